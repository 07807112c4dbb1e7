//! How much of each rerun's output this host has appended, since a copy that is cut short starts again.

use std::{collections::VecDeque, sync::Arc};

use pbs_syntax::{RunId, Stream};
use tokio::sync::Mutex;

/// Nothing says that a copy will not be repeated, so the oldest make way.
const MOST_REMEMBERED: usize = 4096;

type Source = (RunId, Stream);
/// Locked during a write, since an earlier operator's last one may still be under way.
type Length = Arc<Mutex<u64>>;

#[derive(Default)]
pub struct Appends(Mutex<VecDeque<(Source, Length)>>);

impl Appends {
    /// Has `write` append what is new among `bytes`, which start at `offset` of their source.
    pub async fn once<T, F: Future<Output = Result<T, String>>>(
        &self,
        source: Source,
        offset: u64,
        mut bytes: Vec<u8>,
        write: impl FnOnce(Vec<u8>) -> F,
    ) -> Result<T, String> {
        let length = self.length_of(source).await;
        let mut length = length.lock().await;
        let end = offset.saturating_add(bytes.len() as u64).max(*length);
        let known = (length.saturating_sub(offset) as usize).min(bytes.len());
        let reply = write(bytes.split_off(known)).await?;
        *length = end;
        Ok(reply)
    }

    async fn length_of(&self, source: Source) -> Length {
        let mut all = self.0.lock().await;
        if let Some((_, length)) = all.iter().find(|(known, _)| *known == source) {
            return length.clone();
        }
        let length = Length::default();
        all.push_front((source, length.clone()));
        all.truncate(MOST_REMEMBERED);
        length
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[tokio::test]
    async fn a_copy_that_starts_again_doubles_nothing() {
        let (appends, mut file) = (Appends::default(), Vec::<u8>::new());
        for (attempt, offset, text) in [(2, 0, "ab"), (2, 0, "ab"), (2, 2, "cd"), (3, 0, "ab")] {
            let source = (RunId { job: Uuid::nil(), attempt }, Stream::Output);
            let write = |bytes: Vec<u8>| std::future::ready(Ok(bytes));
            file.extend(appends.once(source, offset, text.into(), write).await.unwrap());
        }
        assert_eq!(file, b"abcdab");
    }
}
