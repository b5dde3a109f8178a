//! `fusee enqueue --from`: stores any number of jobs in one transaction and in bounded memory.

#![cfg_attr(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")), allow(unused))]

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use anyhow::Context;
use fusee::{Client, DatabaseConnection, JobId, NewJob, Settings};
use tempfile::SpooledTempFile;

use crate::connection::with_connection_type;
use crate::enqueue::Options;
use crate::json_lines;
use crate::output::{self, Output};

/// How many bytes of payloads, and of ids, `--from` keeps in memory. The rest goes to temporary files.
const SPOOL_BYTES: usize = 8 << 20;
/// A batch of jobs is inserted once it has this many jobs, or this many bytes of payload.
const BATCH_JOBS: usize = 10_000;
const BATCH_BYTES: usize = 4 << 20;
const SPOOL_FAILED: &str = "cannot write a temporary file; TMPDIR sets where it goes";

/// Reads and checks the whole input before the transaction begins, so that a slow pipe holds no lock in the database.
/// The ids are printed after the commit, so that none is printed for a job that was rolled back.
pub fn enqueue_from(
    path: &Path,
    settings: &Settings,
    options: &Options,
    output: Output,
) -> anyhow::Result<()> {
    let mut payloads = Spool::new();
    json_lines::for_each(path, |payload| {
        options.job(payload).map(drop)?;
        writeln!(payloads.0, "{payload}").context(SPOOL_FAILED)
    })?;
    let import =
        Import { client: Client::connect(settings)?, payloads: payloads.into_reader()?, options, output };
    with_connection_type!(import.client.database_kind(), C => {
        output::print(import.run::<C>()?).context("the jobs are stored")
    })
}

/// Text that is written once and then read back, in bounded memory.
struct Spool(BufWriter<SpooledTempFile>);

type SpoolReader = BufReader<SpooledTempFile>;

impl Spool {
    fn new() -> Self {
        Self(BufWriter::new(SpooledTempFile::new(SPOOL_BYTES)))
    }

    fn into_reader(self) -> anyhow::Result<SpoolReader> {
        let mut file = self.0.into_inner().map_err(io::IntoInnerError::into_error).context(SPOOL_FAILED)?;
        file.rewind()?;
        Ok(BufReader::new(file))
    }
}

/// Checked payloads, one on each line, that are to become jobs.
struct Import<'a> {
    client: Client,
    payloads: SpoolReader,
    options: &'a Options,
    output: Output,
}

impl Import<'_> {
    /// Stores all of the jobs or none, and returns their ids as they are to be printed.
    fn run<C: DatabaseConnection>(mut self) -> anyhow::Result<SpoolReader> {
        let (client, first) = (self.client.clone(), self.next_batch()?);
        // A single batch is atomic by itself. Enqueueing it without a transaction keeps the data source's timeout on
        // the call.
        if self.payloads.fill_buf()?.is_empty() {
            return self.store(first, |jobs| client.enqueue_many(jobs));
        }
        client.transaction(|connection: &mut C| {
            self.store(first, |jobs| client.within(connection).enqueue_many(jobs))
        })
    }

    fn store(
        mut self,
        mut batch: Vec<NewJob>,
        mut enqueue: impl FnMut(Vec<NewJob>) -> fusee::Result<Vec<JobId>>,
    ) -> anyhow::Result<SpoolReader> {
        let (start, end) = if self.output.json { ("{\"ids\":[", "]}\n") } else { ("", "") };
        let (mut ids, mut separator) = (Spool::new(), "");
        write!(ids.0, "{start}").context(SPOOL_FAILED)?;
        while !batch.is_empty() {
            for id in enqueue(batch)? {
                match self.output.json {
                    true => write!(ids.0, "{}\"{id}\"", std::mem::replace(&mut separator, ",")),
                    false => writeln!(ids.0, "{id}"),
                }
                .context(SPOOL_FAILED)?;
            }
            batch = self.next_batch()?;
        }
        write!(ids.0, "{end}").context(SPOOL_FAILED)?;
        ids.into_reader()
    }

    fn next_batch(&mut self) -> anyhow::Result<Vec<NewJob>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for payload in (&mut self.payloads).lines().take(BATCH_JOBS) {
            let payload = payload?;
            batch.push(self.options.job(&payload)?);
            bytes += payload.len();
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        Ok(batch)
    }
}
