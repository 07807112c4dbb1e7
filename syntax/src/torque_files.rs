//! The lines of `server_priv/nodes`, `mom_priv/config` and `maui.cfg`. What they mean is left to `import`.

use crate::{ErrorCode, Refusal, digits};

const MAX_NODES: usize = 5000;

/// What a line holds, with its number.
pub type Lines<T> = Result<Vec<(usize, T)>, Refusal>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeLine {
    pub names: Vec<String>,
    /// Such as `np=8`.
    pub settings: Vec<(String, String)>,
    pub properties: Vec<String>,
}

/// `$name value` of `mom_priv/config`, or `NAME[index] value` of `maui.cfg`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub index: Option<String>,
    /// With single blanks between its words.
    pub value: String,
}

fn bad(detail: String) -> Refusal {
    ErrorCode::BadInput.because(detail)
}

/// Files are read with stand-ins for bytes that are not UTF-8, which only a comment may hold.
pub(crate) fn readable(text: &str) -> Result<&str, Refusal> {
    match text.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        true => Err(bad("the text is not UTF-8; convert it with iconv".to_owned())),
        false => Ok(text),
    }
}

/// Reads each line that is more than a comment. A backslash joins the next line to it.
fn read_lines<T>(text: &str, mut read: impl FnMut(&str) -> Result<T, Refusal>) -> Lines<T> {
    let uncommented = |(number, line): (usize, &str)| {
        (number, line.split('#').next().unwrap_or_default().trim().to_owned())
    };
    let (mut lines, mut found) = (crate::numbered_lines(text).map(uncommented), Vec::new());
    while let Some((number, mut line)) = lines.next() {
        while line.ends_with('\\') {
            line.pop();
            line += " ";
            line += &lines.next().unwrap_or_default().1;
        }
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        if !line.is_empty() {
            let item = readable(&line)
                .and_then(&mut read)
                .map_err(|refusal| refusal.within(format!("line {number}")))?;
            found.push((number, item));
        }
    }
    Ok(found)
}

/// The words of `a=1 b = 2 c`, each with its value if it has one.
pub fn pairs(text: &str) -> Vec<(String, Option<String>)> {
    let text = text.replace(" =", "=").replace("= ", "=").replace(", ", ",");
    let pair = |word: &str| match word.split_once('=') {
        Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
        None => (word.to_owned(), None),
    };
    text.split_whitespace().map(pair).collect()
}

/// The names that `gpu[08-10]` stands for. Numbers are padded to the width of the first.
pub fn expand_names(pattern: &str) -> Result<Vec<String>, Refusal> {
    let Some((prefix, rest)) = pattern.split_once('[') else { return Ok(vec![pattern.to_owned()]) };
    let range = rest.split_once(']').and_then(|(range, suffix)| {
        let (first, last) = range.split_once('-')?;
        Some((digits::<u32>(first)?, digits::<u32>(last)?, first.len(), suffix))
    });
    match range {
        Some((first, last, width, suffix))
            if first <= last && ((last - first) as usize) < MAX_NODES && pattern.len() < 256 =>
        {
            Ok((first..=last).map(|number| format!("{prefix}{number:0width$}{suffix}")).collect())
        }
        _ => Err(bad(format!(
            "{pattern:?} is not a range of up to {MAX_NODES} names, such as n[01-16]"
        ))),
    }
}

pub fn read_nodes(text: &str) -> Lines<NodeLine> {
    let mut count = 0;
    read_lines(text, |line| {
        let (name, rest) = line.split_once(' ').unwrap_or((line, ""));
        let names = expand_names(name)?;
        count += names.len();
        if count > MAX_NODES {
            return Err(bad(format!("there are more than {MAX_NODES} nodes, which is the limit")));
        }
        let mut node = NodeLine { names, settings: Vec::new(), properties: Vec::new() };
        for (word, value) in pairs(rest) {
            match value {
                Some(value) => node.settings.push((word, value)),
                None => node.properties.push(word),
            }
        }
        Ok(node)
    })
}

/// For `mom_priv/config` and `maui.cfg`. Names are given in lower case.
pub fn read_parameters(text: &str) -> Lines<Parameter> {
    read_lines(text, |line| {
        let (name, rest) = line.split_at(line.find([' ', '[']).unwrap_or(line.len()));
        let (index, value) = match rest.strip_prefix('[') {
            None => (None, rest),
            Some(rest) => rest
                .split_once(']')
                .map(|(index, value)| (Some(index.trim().to_owned()), value))
                .ok_or_else(|| bad(format!("the [ after {name} is not closed")))?,
        };
        Ok(Parameter { name: name.to_ascii_lowercase(), index, value: value.trim().to_owned() })
    })
}
