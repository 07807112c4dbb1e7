//! Appending a rerun's output once, although a copy that is cut short starts again.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use crate::at;

/// An append that was begun. Everything before it in the source has arrived.
#[derive(Clone, Copy)]
struct Append {
    source_offset: u64,
    file_offset: u64,
    length: u64,
}

impl Append {
    /// How much of the source has arrived. Whatever lies beyond this append is another writer's.
    fn arrived(self, file_length: u64) -> u64 {
        self.source_offset + file_length.saturating_sub(self.file_offset).min(self.length)
    }
}

/// A file that holds the last [`Append`] of one attempt's stream.
pub(crate) struct Bookmark(File);

impl Bookmark {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        at(path, options.open(path)).map(Self)
    }

    /// Appends what is new among `bytes`, which start at `offset` of their source.
    pub fn append_once(self, mut file: File, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // An earlier agent's or operator's last write may still be under way.
        self.0.lock()?;
        let file_offset = file.metadata()?.len();
        let known = self.last()?.arrived(file_offset).saturating_sub(offset);
        let Some(new) = bytes.get(known as usize..).filter(|new| !new.is_empty()) else {
            return Ok(());
        };
        // In this order, a crash at any point leaves a bookmark that is true.
        file.sync_data()?;
        self.set(Append { source_offset: offset + known, file_offset, length: new.len() as u64 })?;
        file.write_all(new)
    }

    /// A new bookmark reads as an empty append at the start.
    fn last(&self) -> io::Result<Append> {
        let mut fields = [[0u8; 8]; 3];
        self.0.read_at(fields.as_flattened_mut(), 0)?;
        let [source_offset, file_offset, length] = fields.map(u64::from_le_bytes);
        Ok(Append { source_offset, file_offset, length })
    }

    fn set(&self, append: Append) -> io::Result<()> {
        let fields = [append.source_offset, append.file_offset, append.length];
        self.0.write_all_at(fields.map(u64::to_le_bytes).as_flattened(), 0)?;
        self.0.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn output_in(directory: &Path) -> File {
        File::options().append(true).create(true).open(directory.join("out")).unwrap()
    }

    /// Returns all of the output file.
    fn deliver(directory: &Path, attempt: &str, chunks: &[(u64, &str)]) -> String {
        for (offset, text) in chunks {
            let bookmark = Bookmark::open(&directory.join(attempt)).unwrap();
            bookmark.append_once(output_in(directory), *offset, text.as_bytes()).unwrap();
        }
        fs::read_to_string(directory.join("out")).unwrap()
    }

    #[test]
    fn a_copy_that_starts_again_doubles_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let chunks = [(0, "ab"), (0, "ab"), (2, "cd"), (4, ""), (0, "ab"), (2, "cd")];
        assert_eq!(deliver(directory.path(), "2", &chunks), "abcd");
        assert_eq!(deliver(directory.path(), "3", &chunks), "abcdabcd");
    }

    #[test]
    fn a_write_that_was_cut_short_is_completed() {
        for length in 2..=4 {
            let directory = tempfile::tempdir().unwrap();
            let chunks = [(0, "ab"), (2, "cd")];
            deliver(directory.path(), "2", &chunks);
            output_in(directory.path()).set_len(length).unwrap();
            assert_eq!(deliver(directory.path(), "2", &chunks), "abcd");
        }
    }

    #[test]
    fn another_writers_bytes_are_not_taken_for_the_copys() {
        let directory = tempfile::tempdir().unwrap();
        deliver(directory.path(), "2", &[(0, "ab")]);
        output_in(directory.path()).write_all(b"--").unwrap();
        assert_eq!(deliver(directory.path(), "2", &[(0, "ab"), (2, "cd")]), "ab--cd");
    }
}
