//! Starts and stops the instance processes of a load test, and collects their progress.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use crossbeam_channel::{Receiver, Sender};
use rustix::process::{Pid, Signal, kill_process};

use super::instance::{InstanceSpec, Progress, memory_mb};
use crate::Sources;
use crate::load_test::audit::report::{Report, rounded};
use crate::load_test::jobs::shape::Runs;
use crate::load_test::options::Bench;

pub struct Fleet<'a> {
    bench: &'a Bench<'a>,
    sources: Sources,
    /// Every process started so far, including those that have ended.
    members: Vec<Member>,
    /// Messages from the processes, each with an index into `members`. `None` means that the process's output has
    /// ended.
    inbox: Receiver<(usize, Option<Progress>)>,
    outbox: Sender<(usize, Option<Progress>)>,
    pub runs: Runs,
}

struct Member {
    /// The number of the instance, from 0. A replacement process gets the slot of the one that died.
    slot: usize,
    process: Child,
    latest: Option<Progress>,
    has_ended: bool,
}

impl<'a> Fleet<'a> {
    /// Spawns the instances and waits until all are ready to start. The first instance will enqueue `produce` jobs
    /// itself.
    pub fn launch(bench: &'a Bench<'a>, sources: Sources, produce: u64) -> anyhow::Result<Self> {
        let (outbox, inbox) = crossbeam_channel::unbounded();
        let mut fleet = Self { bench, sources, members: Vec::new(), inbox, outbox, runs: Runs::default() };
        for slot in 0..bench.options.instances.into() {
            fleet.spawn(slot, if slot == 0 { produce } else { 0 })?;
        }
        while fleet.members.iter().any(|member| member.latest.is_none()) {
            fleet.receive(Duration::from_millis(100));
            fleet.check_alive()?;
        }
        Ok(fleet)
    }

    fn spawn(&mut self, slot: usize, produce: u64) -> anyhow::Result<()> {
        let mut process = Command::new(std::env::current_exe()?)
            .arg("load-test-instance")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start an instance")?;
        let (number, outbox) = (self.members.len(), self.outbox.clone());
        let lines = BufReader::new(process.stdout.take().expect("piped")).lines();
        std::thread::spawn(move || {
            for progress in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                let _ = outbox.send((number, Some(progress)));
            }
            let _ = outbox.send((number, None));
        });
        let Bench { options, prefix, .. } = self.bench;
        let mut shape = options.shape.clone();
        shape.own_commits |= !options.tuned;
        let spec = InstanceSpec {
            has_sleepers: self.bench.options.sleeping > 0,
            sources: options.on_node(&self.sources, slot),
            workload: options.workload,
            prefix: prefix.clone(),
            shape,
            instances: options.instances,
            produce,
        };
        let mut member = Member { slot, process, latest: None, has_ended: false };
        member.send_line(&serde_json::to_string(&spec)?);
        self.members.push(member);
        Ok(())
    }

    pub fn start(&mut self) {
        self.members.iter_mut().for_each(|member| member.send_line("go"));
    }

    /// Processes the messages that have arrived, waiting up to `limit` for the first. Returns false if none came.
    pub fn receive(&mut self, limit: Duration) -> bool {
        let Ok(first) = self.inbox.recv_timeout(limit) else { return false };
        for (number, progress) in [first].into_iter().chain(self.inbox.try_iter()) {
            let member = &mut self.members[number];
            member.has_ended = progress.is_none();
            if let Some(mut progress) = progress {
                self.runs.append(std::mem::take(&mut progress.runs));
                member.latest = Some(progress);
            }
        }
        true
    }

    pub fn finished(&self) -> u64 {
        self.latest_progress().map(|(_, progress)| progress.finished).sum()
    }

    /// The current memory use of the instance that uses the most.
    pub fn rss_mb(&self) -> Option<f64> {
        self.members
            .iter()
            .filter_map(|member| memory_mb(member.process.id(), "VmRSS:"))
            .reduce(f64::max)
            .map(rounded)
    }

    pub fn check_alive(&self) -> anyhow::Result<()> {
        self.bench.check_interrupt()?;
        match self.members.iter().find(|member| member.has_ended) {
            Some(member) => bail!("instance {} ended early", member.slot + 1),
            None => Ok(()),
        }
    }

    pub fn signal(&mut self, slot: usize, signal: Signal) {
        // A child keeps its process id until it is waited for, so the signal cannot reach an unrelated process.
        if let Some(member) = self.members.iter().rfind(|member| member.slot == slot) {
            let _ = kill_process(Pid::from_child(&member.process), signal);
        }
    }

    /// Starts a replacement for each instance that has ended, as a process supervisor would.
    pub fn replace_ended(&mut self) -> anyhow::Result<()> {
        for slot in 0..self.bench.options.instances.into() {
            if let Some(member) =
                self.members.iter_mut().rfind(|member| member.slot == slot).filter(|member| member.has_ended)
            {
                member.process.wait()?;
                self.spawn(slot, 0)?;
                self.members.last_mut().expect("just spawned").send_line("go");
            }
        }
        Ok(())
    }

    /// Shuts the instances down, and puts their totals in the report.
    pub fn finish(mut self, report: &mut Report) -> Runs {
        self.members.iter_mut().for_each(|member| drop(member.process.stdin.take()));
        while self.members.iter().any(|member| !member.has_ended) {
            self.receive(Duration::from_secs(1));
        }
        report.shares = vec![0; self.bench.options.instances.into()];
        for (slot, progress) in self.latest_progress() {
            report.shares[slot] += progress.finished;
            report.conflicts += progress.conflicts;
        }
        report.worker_cpu_s = rounded(self.latest_progress().map(|(_, progress)| progress.cpu_s).sum());
        report.peak_rss_mb = self
            .latest_progress()
            .filter_map(|(_, progress)| progress.peak_rss_mb)
            .reduce(f64::max)
            .map(rounded);
        std::mem::take(&mut self.runs)
    }

    fn latest_progress(&self) -> impl Iterator<Item = (usize, &Progress)> {
        self.members.iter().filter_map(|member| Some((member.slot, member.latest.as_ref()?)))
    }
}

impl Member {
    /// Writes a line to the process. A failed write is ignored: the process has ended, and the end of its output
    /// reports that.
    fn send_line(&mut self, line: &str) {
        self.process.stdin.iter_mut().for_each(|input| drop(writeln!(input, "{line}")));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
