//! Finding the `#PBS` lines of a script.

use crate::{ErrorCode, QsubArgs, Refusal};

const DEFAULT_PREFIX: &str = "#PBS";

/// Removes what Windows editors add and a shell cannot read: a byte-order mark and CRLF.
pub fn normalise_script(script: &str) -> String {
    script.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

impl QsubArgs {
    /// Reads the directives that come before a script's first command.
    pub fn from_script(script: &str, prefix: Option<&str>) -> Result<Self, Refusal> {
        let prefix = prefix.unwrap_or(DEFAULT_PREFIX);
        let mut args = Self::default();
        if prefix.is_empty() {
            return Ok(args);
        }
        let mut lines = (1..).zip(script.trim_start_matches('\u{feff}').lines());
        while let Some((number, line)) = lines.next() {
            let trimmed = line.trim_start();
            if let Some(rest) = directive(trimmed, prefix) {
                let mut text = rest.to_owned();
                while text.ends_with('\\') {
                    text.pop();
                    let next = lines.next().map_or("", |(_, line)| line);
                    text += directive(next.trim_start(), prefix).unwrap_or(next);
                }
                args.read_directive(&text, number)
                    .map_err(|refusal| refusal.within(format!("line {number}")))?;
            } else if !(trimmed.is_empty() || trimmed.starts_with('#') || line.starts_with(':')) {
                if let Some((late, _)) = lines.find(|(_, line)| directive(line, prefix).is_some()) {
                    args.warnings.push(format!(
                        "line {late}: {prefix} lines after the first command (line {number}) have no effect"
                    ));
                }
                break;
            }
        }
        Ok(args)
    }

    fn read_directive(&mut self, text: &str, line: u32) -> Result<(), Refusal> {
        // Text pasted from a web page brings no-break spaces. shlex drops a trailing comment.
        let split = shlex::split(&text.replace('\u{a0}', " "))
            .ok_or_else(|| ErrorCode::BadInput.because("unmatched quote; close it or remove it"))?;
        let mut words: Vec<String> = Vec::new();
        for word in split {
            match words.last_mut() {
                // `-l nodes=1, walltime=60` is one list.
                Some(last) if last.ends_with(',') && !word.starts_with('-') => *last += &word,
                _ => words.push(word),
            }
        }
        let stray = self.read_words(words)?;
        match stray.first() {
            None => {}
            Some(word) if word.starts_with(['–', '—', '−']) => {
                return Err(ErrorCode::Usage
                    .because(format!("{word:?} starts with a typographic dash; type a plain -")));
            }
            Some(_) => self.warnings.push(format!(
                "line {line}: {:?} belongs to no option and has no effect",
                stray.join(" ")
            )),
        }
        Ok(())
    }
}

/// The text after the prefix. `#PBS_O_WORKDIR is ...` and the like are comments.
fn directive<'a>(line: &'a str, prefix: &str) -> Option<&'a str> {
    line.strip_prefix(prefix)
        .filter(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_'))
}
