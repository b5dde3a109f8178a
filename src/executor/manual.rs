//! Executors with no threads of their own. The test kit takes their steps one after another.

use std::sync::Arc;

use super::acquisition::Acquisition;
use super::core::Core;
use super::{Blueprint, completion, renewal, worker};
use crate::error::Result;
use crate::time::DbTime;

pub(crate) struct ManualExecutors(Vec<(Arc<Core>, Vec<Acquisition>)>);

impl ManualExecutors {
    pub fn new(blueprints: Vec<Blueprint>) -> Self {
        let executor = |blueprint| {
            let core = Arc::new(Core::new(blueprint, None));
            // A closed pool hires nobody, so its jobs stay in the queue.
            core.pools.iter().for_each(|pool| pool.close());
            let acquisitions =
                (0..core.feeds.len()).map(|seat| Acquisition::new(core.clone(), seat)).collect();
            (core, acquisitions)
        };
        Self(blueprints.into_iter().map(executor).collect())
    }

    pub fn beat(&self) -> Result<()> {
        renewal::beat(&self.0[0].0)
    }

    /// Runs the jobs of one claim from each feed. False if there were none.
    pub fn step(&mut self) -> Result<bool> {
        let mut has_run = false;
        for (core, acquisitions) in &mut self.0 {
            if core.gate.is_some() {
                let mut pass = crate::store::InboxPass::default();
                while core.store.take_from_inbox(&mut pass)? {}
                while core.store.resolve()?.again_in.is_some_and(|wait| wait.is_zero()) {}
            }
            for acquisition in acquisitions {
                acquisition.claim_once()?;
                for task in core.pools.iter().flat_map(|pool| pool.take_queued()) {
                    worker::run_here(core, task)?;
                    completion::flush(core)?;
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
        let feeds = self.0.iter().flat_map(|(_, acquisitions)| acquisitions);
        Ok(feeds.filter_map(|acquisition| acquisition.next_due(now)).chain(recheck).min())
    }
}
