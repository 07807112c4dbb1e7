//! Tests of failover.
