//! Changes to the server, its queues and its nodes.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Configure {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Configured {}
