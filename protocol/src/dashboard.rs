//! What the dashboard asks and is told.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PageRequest {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Page {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Readings {}
