//! Sets of numbers written as ranges: array indices, slots and CPUs.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use rangemap::RangeInclusiveSet;

use crate::{ErrorCode, Refusal, digits};

/// A stepped range is stored number by number, so parsing bounds how many it may hold.
const MAX_STEPPED: u64 = 200_000;

/// A set such as `0-3,8,10-20:2`. `Display` writes plain ranges, as the kernel and Torque do.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde_with::DeserializeFromStr)]
pub struct IndexSet(RangeInclusiveSet<u32>);

impl IndexSet {
    pub fn len(&self) -> u64 {
        self.0.iter().map(|range| u64::from(range.end() - range.start()) + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.contains(&index)
    }

    pub fn first(&self) -> Option<u32> {
        self.0.first().map(|range| *range.start())
    }

    pub fn last(&self) -> Option<u32> {
        self.0.last().map(|range| *range.end())
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().flat_map(Clone::clone)
    }

    pub fn insert(&mut self, index: u32) {
        self.0.insert(index..=index);
    }

    pub fn remove(&mut self, index: u32) {
        self.0.remove(index..=index);
    }

    pub fn add_all(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    pub fn remove_all(&mut self, other: &Self) {
        other.0.iter().for_each(|range| self.0.remove(range.clone()));
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// The shortest form: evenly spaced numbers become one stepped range.
    pub fn compact(&self) -> String {
        let ranges: Vec<_> = self.0.iter().collect();
        let mut parts = Vec::new();
        let mut rest = ranges.as_slice();
        while let [first, ..] = rest {
            let step = rest.get(1).map_or(0, |second| second.start() - first.start());
            let evenly_spaced = |(position, range): &(usize, &&RangeInclusive<u32>)| {
                range.start() == range.end()
                    && u64::from(range.start() - first.start())
                        == *position as u64 * u64::from(step)
            };
            let taken = match rest.iter().enumerate().take_while(evenly_spaced).count() {
                count @ 4.. => {
                    parts.push(format!("{}-{}:{step}", first.start(), rest[count - 1].start()));
                    count
                }
                _ => {
                    parts.push(range_text(first));
                    1
                }
            };
            rest = &rest[taken..];
        }
        parts.join(",")
    }
}

fn range_text(range: &RangeInclusive<u32>) -> String {
    match (range.start(), range.end()) {
        (start, end) if start == end => start.to_string(),
        (start, end) => format!("{start}-{end}"),
    }
}

fn read_range(item: &str) -> Option<(RangeInclusive<u32>, usize)> {
    let (range, step) = item.split_once(':').unwrap_or((item, "1"));
    let (start, end) = range.split_once('-').unwrap_or((range, range));
    let (start, end, step) = (digits(start)?, digits(end)?, digits(step)?);
    (start <= end && end < u32::MAX && step > 0).then_some((start..=end, step))
}

impl FromStr for IndexSet {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let mut set = Self::default();
        let mut stepped = 0;
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (range, step) = read_range(item).ok_or_else(|| {
                ErrorCode::BadArray.because(format!(
                    "{item:?} is not a range; write 7, 1-100 or 0-100:10, the lower number first"
                ))
            })?;
            if step == 1 {
                set.0.insert(range);
                continue;
            }
            stepped += u64::from(range.end() - range.start()) / step as u64;
            if stepped > MAX_STEPPED {
                return Err(crate::array::too_large(item));
            }
            range.step_by(step).for_each(|index| set.insert(index));
        }
        Ok(set)
    }
}

impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(range_text).collect::<Vec<_>>().join(","))
    }
}

impl serde::Serialize for IndexSet {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.compact())
    }
}

impl FromIterator<u32> for IndexSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        Self(indices.into_iter().map(|index| index..=index).collect())
    }
}

crate::scalar::text_schema!(IndexSet);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicates_and_neighbours_merge() {
        let set: IndexSet = "5,1-3,4,2, 9".parse().unwrap();
        assert_eq!((set.to_string().as_str(), set.len()), ("1-5,9", 6));
    }

    #[test]
    fn only_the_compact_form_uses_steps() {
        let set: IndexSet = "0-6:2,20-21".parse().unwrap();
        assert_eq!(set.to_string(), "0,2,4,6,20-21");
        assert_eq!(set.compact(), "0-6:2,20-21");
    }

    #[test]
    fn a_vast_stepped_range_is_refused_without_expanding_it() {
        assert!("0-4000000000:2".parse::<IndexSet>().unwrap_err().detail.contains("limit"));
    }
}
