//! Array requests: `-t 1,10,50-100%5` and `-J 0-100:10`.

use std::str::FromStr;

use crate::{ErrorCode, IndexSet, Refusal};

// Together these bound the lists of indices in an array's status, which must fit in etcd.
const MAX_ELEMENTS: u64 = 100_000;
const MAX_INDEX: u32 = 9_999_999;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ArrayRequest {
    pub indices: IndexSet,
    /// How many elements may run at once.
    pub slot_limit: Option<u32>,
}

pub(crate) fn too_large(text: &str) -> Refusal {
    ErrorCode::BadArray.because(format!(
        "Requested array size too large, limit is {MAX_ELEMENTS}; split {text} into several arrays"
    ))
}

impl FromStr for ArrayRequest {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let bad = |fix: &str| ErrorCode::BadArray.because(format!("array {text:?}: {fix}"));
        let (ranges, slot_limit) = match text.split_once('%') {
            None => (text, None),
            Some((ranges, limit)) => match crate::digits(limit.trim()) {
                Some(limit @ 1..) => (ranges, Some(limit)),
                _ => return Err(bad("the limit after % must be 1 or more, as in 1-100%10")),
            },
        };
        let indices: IndexSet = ranges.parse()?;
        match indices.last() {
            None => Err(bad("name at least one index, as in 1-100")),
            Some(_) if indices.len() > MAX_ELEMENTS => Err(too_large(text)),
            Some(last) if last > MAX_INDEX => Err(bad(&format!("indices end at {MAX_INDEX}"))),
            Some(_) => Ok(Self { indices, slot_limit }),
        }
    }
}
