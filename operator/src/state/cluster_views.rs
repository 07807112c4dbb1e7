//! The server, its queues and its nodes, as `qstat`, `pbsnodes` and `qmgr` are shown them.

use pbs_crds::{JobCounts, PbsQueue};
use pbs_protocol::{Answer, NodeView, QueueView, ServerView};
use pbs_syntax::{RunId, RunState, Size};

use super::{Caller, State};

impl State {
    pub fn query_server(&self, caller: &Caller) -> Answer<ServerView> {
        self.authorise(caller)?;
        let mut jobs = JobCounts::default();
        self.counts.values().for_each(|counts| jobs.combine(counts, u64::saturating_add));
        Ok(ServerView {
            spec: self.settings.clone(),
            status: self
                .server
                .as_ref()
                .and_then(|server| server.status.clone())
                .unwrap_or_default(),
            jobs,
            version: env!("CARGO_PKG_VERSION").to_owned(),
        })
    }

    pub fn query_queues(&self, caller: &Caller) -> Answer<Vec<QueueView>> {
        self.authorise(caller)?;
        let view = |(name, queue): (&String, &PbsQueue)| QueueView {
            name: name.clone(),
            spec: queue.spec.clone(),
            jobs: self.counts_of(name),
        };
        Ok(self.queues.iter().map(view).collect())
    }

    fn is_suspended(&self, id: RunId) -> bool {
        let mut peers = self.run(id).into_iter().flat_map(|run| run.peers.iter().flatten());
        peers.any(|peer| matches!(peer.state, RunState::Running { is_suspended: true, .. }))
    }

    pub fn query_nodes(&self, caller: &Caller) -> Answer<Vec<NodeView>> {
        self.authorise(caller)?;
        let views = self.nodes.iter().filter(|(_, node)| node.is_listed()).map(|(name, node)| {
            let jobs = node.holds.iter().filter_map(|(id, slice)| {
                let job = self.jobs.get(&id.job)?;
                Some((slice.cores.clone(), job.id_of(job.runs.get(&id.attempt)?.status.index)))
            });
            let mut jobs: Vec<_> = jobs.collect();
            jobs.sort_by_key(|(cores, _)| cores.first());
            let spec = node.object.as_ref().map(|object| object.spec.clone()).unwrap_or_default();
            let slices = || node.holds.values();
            NodeView {
                name: name.clone(),
                spec,
                status: self.node_status(name, node),
                jobs,
                suspended_jobs: node.holds.keys().filter(|id| self.is_suspended(**id)).count()
                    as u64,
                used_memory: Size(
                    slices().flat_map(|slice| &slice.memory).map(|size| size.0).sum(),
                ),
                used_gpus: slices().map(|slice| slice.gpus.len()).sum(),
            }
        });
        Ok(views.collect())
    }
}
