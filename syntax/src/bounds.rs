//! The least and the most that a queue or the server lets a job ask for.

use std::cmp::Ordering;

use crate::{
    Duration, ErrorCode, Refusal, Request, ResourceList, Size,
    chunks::count,
    resources::{SIZES, TIMES},
};

impl Request {
    /// How much of the resource `name` is asked for, to compare with a queue's limit.
    ///
    /// Cores, nodes, GPUs and memory count however they were written, so that `select=` or
    /// `pmem=` is no way around a limit.
    fn amount(&self, list: &ResourceList, name: &str) -> Option<u64> {
        match name {
            // `procs` says nothing of nodes.
            "nodes" | "nodect" => {
                let procs = list.value("procs").and_then(|procs| quantity("procs", procs).ok());
                Some(self.node_count().saturating_sub(procs.unwrap_or(0)).max(1))
            }
            "procs" | "procct" | "ncpus" => Some(self.cores()),
            "gpus" | "ngpus" => Some(self.total(|chunk| chunk.gpus.into())),
            "mem" => {
                let sum = self.total(|chunk| chunk.memory.map_or(0, |size| size.0));
                // Dividing `mem` among the chunks has rounded each share up.
                let written = list.value("mem").and_then(|mem| quantity(name, mem).ok());
                written
                    .filter(|written| written.abs_diff(sum) < self.node_count())
                    .or(Some(sum))
                    .filter(|bytes| *bytes > 0)
            }
            _ => quantity(name, list.value(name)?).ok(),
        }
    }

    /// Checks the request against the least and the most that `owner` (a queue, say) allows.
    pub fn check_bounds(
        &self,
        list: &ResourceList,
        (least, most): (&ResourceList, &ResourceList),
        owner: &str,
    ) -> Result<(), Refusal> {
        let sides = [(most, "max", Ordering::Greater), (least, "min", Ordering::Less)];
        for (bounds, side, violation) in sides {
            for (name, bound) in bounds.normalised().iter() {
                let limit = quantity(name, &bound.0)?;
                let Some(asked) =
                    self.amount(list, name).filter(|asked| asked.cmp(&limit) == violation)
                else {
                    continue;
                };
                let (asked, limit) = (quantity_text(name, asked), quantity_text(name, limit));
                return Err(ErrorCode::OverLimit.because(format!(
                    "cannot satisfy {owner} {side} {name} requirement: the job asks for {asked} \
                     and the {side}imum is {limit}; change the request, or pick a queue from qstat -q"
                )));
            }
        }
        Ok(())
    }
}

impl ResourceList {
    /// Checks that this list can serve as a queue's least or most.
    pub fn check_as_bounds(&self) -> Result<(), Refusal> {
        let counts = ["nodes", "nodect", "procs", "procct", "ncpus", "gpus", "ngpus"];
        let known = [SIZES, TIMES, &counts].concat();
        self.normalised().iter().try_for_each(|(name, bound)| {
            let amount =
                match known.contains(&name.as_str()) {
                    true => quantity(name, &bound.0),
                    false => Err(ErrorCode::UnknownResource
                        .because(format!("use one of {}", known.join(", ")))),
                };
            amount.map(drop).map_err(|refusal| refusal.within(format!("the limit on {name}")))
        })
    }
}

fn quantity(name: &str, text: &str) -> Result<u64, Refusal> {
    if TIMES.contains(&name) {
        text.parse().map(|Duration(seconds)| seconds)
    } else if SIZES.contains(&name) {
        text.parse().map(|Size(bytes)| bytes)
    } else {
        // As in Torque, only the leading number of `nodes=2:ppn=8` is a limit.
        count(name, text.split(':').next().unwrap_or(text), 0).map(u64::from)
    }
}

fn quantity_text(name: &str, amount: u64) -> String {
    if TIMES.contains(&name) {
        Duration(amount).to_string()
    } else if SIZES.contains(&name) {
        Size(amount).to_string()
    } else {
        amount.to_string()
    }
}
