//! Tests of submit_hosts.
