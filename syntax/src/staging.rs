//! Files to copy before and after a job: `-W stagein=on_node@host:on_host`.

use crate::{ErrorCode, Refusal};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staging {
    pub on_node: String,
    pub host: String,
    pub on_host: String,
}

impl Staging {
    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>, Refusal> {
        let read = |item: &str| {
            let (on_node, rest) = item.trim().split_once('@')?;
            let (host, on_host) = rest.split_once(':')?;
            [on_node, host, on_host].iter().all(|part| !part.is_empty()).then(|| Self {
                on_node: on_node.into(),
                host: host.into(),
                on_host: on_host.into(),
            })
        };
        let refuse = |item| {
            ErrorCode::Usage
                .because(format!("illegal staging {item:?}; write path_on_node@host:path_on_host"))
        };
        text.split(',').map(|item| read(item).ok_or_else(|| refuse(item))).collect()
    }
}
