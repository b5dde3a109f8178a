//! Starts, hears and ends the instance processes of a load test.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use crossbeam_channel::{Receiver, Sender};
use rustix::process::{Pid, Signal, kill_process};

use super::Bench;
use super::instance::{Bulletin, Orders, memory_mb};
use super::report::{Report, rounded};
use super::shape::Runs;
use crate::Sources;

pub(super) struct Fleet<'a> {
    bench: &'a Bench<'a>,
    sources: Sources,
    /// Every process so far, with the ended ones.
    members: Vec<Member>,
    /// A member's number, and its bulletin or else the end of its output.
    inbox: Receiver<(usize, Option<Bulletin>)>,
    outbox: Sender<(usize, Option<Bulletin>)>,
    pub runs: Runs,
}

struct Member {
    /// Which of the instances it is. A replacement takes the seat of the one that died.
    seat: usize,
    process: Child,
    latest: Option<Bulletin>,
    has_ended: bool,
}

impl<'a> Fleet<'a> {
    /// Returns when every instance is ready to start. The first will enqueue `produce` jobs itself.
    pub fn launch(bench: &'a Bench<'a>, sources: Sources, produce: u64) -> anyhow::Result<Self> {
        let (outbox, inbox) = crossbeam_channel::unbounded();
        let mut fleet = Self { bench, sources, members: Vec::new(), inbox, outbox, runs: Runs::default() };
        for seat in 0..bench.options.instances.into() {
            fleet.spawn(seat, if seat == 0 { produce } else { 0 })?;
        }
        while fleet.members.iter().any(|member| member.latest.is_none()) {
            fleet.listen(Duration::from_millis(100));
            fleet.check_alive()?;
        }
        Ok(fleet)
    }

    fn spawn(&mut self, seat: usize, produce: u64) -> anyhow::Result<()> {
        let mut process = Command::new(std::env::current_exe()?)
            .arg("load-test-instance")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start an instance")?;
        let (number, outbox) = (self.members.len(), self.outbox.clone());
        let lines = BufReader::new(process.stdout.take().expect("piped")).lines();
        std::thread::spawn(move || {
            for bulletin in lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                let _ = outbox.send((number, Some(bulletin)));
            }
            let _ = outbox.send((number, None));
        });
        let Bench { options, prefix, .. } = self.bench;
        let orders = Orders {
            has_blocked_jobs: self.bench.options.blocked > 0,
            sources: self.sources.clone(),
            workload: options.workload,
            prefix: prefix.clone(),
            shape: options.shape.clone(),
            produce,
        };
        let mut member = Member { seat, process, latest: None, has_ended: false };
        member.tell(&serde_json::to_string(&orders)?);
        self.members.push(member);
        Ok(())
    }

    pub fn start(&mut self) {
        self.members.iter_mut().for_each(|member| member.tell("go"));
    }

    /// Takes in the bulletins that have come, or waits this long for one. False if none came.
    pub fn listen(&mut self, limit: Duration) -> bool {
        let Ok(first) = self.inbox.recv_timeout(limit) else { return false };
        for (number, bulletin) in [first].into_iter().chain(self.inbox.try_iter()) {
            let member = &mut self.members[number];
            member.has_ended = bulletin.is_none();
            if let Some(mut bulletin) = bulletin {
                self.runs.append(std::mem::take(&mut bulletin.runs));
                member.latest = Some(bulletin);
            }
        }
        true
    }

    pub fn finished(&self) -> u64 {
        self.bulletins().map(|(_, bulletin)| bulletin.finished).sum()
    }

    /// Of the largest instance, at present.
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
            Some(member) => bail!("instance {} ended early", member.seat + 1),
            None => Ok(()),
        }
    }

    pub fn signal(&mut self, seat: usize, signal: Signal) {
        // Until it is waited for, a process keeps its id, so this cannot reach a stranger.
        if let Some(member) = self.members.iter().rfind(|member| member.seat == seat) {
            let _ = kill_process(Pid::from_child(&member.process), signal);
        }
    }

    /// Does what a supervisor would.
    pub fn replace_ended(&mut self) -> anyhow::Result<()> {
        for seat in 0..self.bench.options.instances.into() {
            if let Some(member) =
                self.members.iter_mut().rfind(|member| member.seat == seat).filter(|member| member.has_ended)
            {
                member.process.wait()?;
                self.spawn(seat, 0)?;
                self.members.last_mut().expect("just spawned").tell("go");
            }
        }
        Ok(())
    }

    /// Shuts the instances down, and puts their totals in the report.
    pub fn finish(mut self, report: &mut Report) -> Runs {
        self.members.iter_mut().for_each(|member| drop(member.process.stdin.take()));
        while self.members.iter().any(|member| !member.has_ended) {
            self.listen(Duration::from_secs(1));
        }
        report.shares = vec![0; self.bench.options.instances.into()];
        for (seat, bulletin) in self.bulletins() {
            report.shares[seat] += bulletin.finished;
            report.conflicts += bulletin.conflicts;
        }
        report.worker_cpu_s = rounded(self.bulletins().map(|(_, bulletin)| bulletin.cpu_s).sum());
        report.peak_rss_mb =
            self.bulletins().filter_map(|(_, bulletin)| bulletin.peak_rss_mb).reduce(f64::max).map(rounded);
        std::mem::take(&mut self.runs)
    }

    fn bulletins(&self) -> impl Iterator<Item = (usize, &Bulletin)> {
        self.members.iter().filter_map(|member| Some((member.seat, member.latest.as_ref()?)))
    }
}

impl Member {
    /// A process that cannot be told has ended, and its output will say so.
    fn tell(&mut self, line: &str) {
        self.process.stdin.iter_mut().for_each(|input| drop(writeln!(input, "{line}")));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
