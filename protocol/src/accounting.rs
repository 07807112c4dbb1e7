//! Accounting records.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordQuery {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RecordBatch {}
