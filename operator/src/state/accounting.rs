//! The accounting records of the jobs in memory.

#[derive(Default)]
pub struct Accounts {}
