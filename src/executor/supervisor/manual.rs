//! Executors with no threads of their own. The test kit takes their steps one after another.

use std::sync::Arc;

use crate::error::Result;
use crate::executor::services::acquisition::Acquisition;
use crate::executor::services::{completion, renewal};
use crate::executor::state::{ExecutorSpec, ExecutorState};
use crate::executor::worker;
use crate::time::DbTime;

pub(crate) struct ManualExecutors(Vec<(Arc<ExecutorState>, Vec<Acquisition>)>);

impl ManualExecutors {
    pub fn new(specs: Vec<ExecutorSpec>) -> Self {
        let executor = |spec| {
            let state = Arc::new(ExecutorState::new(spec, None));
            state.outbox.flush.get_or_init(|| completion::flush);
            // A closed pool spawns no worker, so its jobs stay in the queue for `step` to run.
            state.pools.iter().for_each(|pool| pool.close());
            let acquisitions = (0..state.sources.len())
                .map(|source_id| Acquisition::new(state.clone(), source_id))
                .collect();
            (state, acquisitions)
        };
        Self(specs.into_iter().map(executor).collect())
    }

    pub fn beat(&self) -> Result<()> {
        renewal::beat(&self.0[0].0)
    }

    /// Runs the jobs of one claim from each source. False if there were none.
    pub fn step(&mut self) -> Result<bool> {
        let mut has_run = false;
        for (state, acquisitions) in &mut self.0 {
            if state.resolver_signal.is_some() {
                let mut pass = crate::store::InboxPass::default();
                while state.store.take_from_inbox(&mut pass)? {}
                while state.store.resolve()?.again_in.is_some_and(|wait| wait.is_zero()) {}
            }
            // The first source must know what is due in the second, or priority would not decide between them.
            acquisitions[1..].iter_mut().try_for_each(Acquisition::refresh)?;
            for acquisition in acquisitions {
                acquisition.claim_once()?;
                // With nothing else to run, no more jobs can come, so a batch has nothing to wait for.
                if state.load().queued == 0 {
                    state
                        .gathering
                        .take(None)
                        .into_iter()
                        .for_each(|it| worker::dispatch::queue_batch(state, it));
                }
                for job in state.pools.iter().flat_map(|pool| pool.take_queued()) {
                    worker::run_here(state, job)?;
                    completion::flush(state)?;
                    has_run = true;
                }
            }
        }
        Ok(has_run)
    }

    /// When something next comes due, after a step that ran nothing.
    pub fn next_due(&self) -> Result<Option<DbTime>> {
        let main = &self.0[0].0;
        let now = main.config.clock.now();
        let recheck = main.store.resolve()?.again_in.map(|wait| now + wait);
        let sources = self.0.iter().flat_map(|(_, acquisitions)| acquisitions);
        Ok(sources.filter_map(|acquisition| acquisition.next_due(now)).chain(recheck).min())
    }
}
