//! Who may change the server, its queues and its nodes.
