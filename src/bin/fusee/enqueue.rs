//! `fusee enqueue`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use chrono::{DateTime, Utc};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fusee::{Client, JobId, JobType, NewJob, QueueName, RetryPolicy, Settings};
use serde_json::json;

use crate::BadInput;
use crate::output::Output;

/// Enough for the library to see that a line is over its limit of 8 MiB, without reading all of it.
const LONGEST_LINE: u64 = 9 << 20;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// The job's type
    #[arg(value_name = "TYPE")]
    job_type: JobType,
    /// The payload
    #[arg(value_name = "JSON", default_value = "{}")]
    payload: String,
    /// Enqueue one job for each line of JSON in this file (- for standard input), all or nothing
    #[arg(long, value_name = "FILE", conflicts_with = "payload")]
    from: Option<PathBuf>,
    /// Run after this long, such as PT30S or 5m
    #[arg(long = "in", value_name = "DURATION", value_parser = fusee::parse_duration, conflicts_with = "at")]
    delay: Option<Duration>,
    /// Run at this time, such as 2040-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<DateTime<Utc>>,
    /// The queue
    #[arg(long, default_value_t)]
    queue: QueueName,
    /// Within a queue, higher priorities start first
    #[arg(long, default_value_t)]
    priority: i32,
    /// This job's retry policy: exponential, R5/PT10S or PT1M,PT5M
    #[arg(long, value_name = "POLICY")]
    retry: Option<RetryPolicy>,
    /// Jobs with this key run one at a time, in order
    #[arg(long, value_name = "KEY")]
    exclusive: Option<String>,
    /// Keep the exclusive key through retries and as a dead letter
    #[arg(long, requires = "exclusive")]
    strict: bool,
    /// While a job with this key is unfinished, print its id and store nothing
    #[arg(long, value_name = "KEY", conflicts_with = "from")]
    unique: Option<String>,
    /// Replace the job that has the unique key, unless it is running
    #[arg(long, requires = "unique")]
    replace: bool,
    /// A name to find it by, such as an order number
    #[arg(long, value_name = "KEY")]
    business_key: Option<String>,
    /// An entry for its metadata, which a program gets in FUSEE_METADATA
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_entry)]
    metadata: Vec<(String, String)>,
    /// Start once these jobs have finished
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    after_all: Vec<JobId>,
}

pub fn enqueue(settings: &Settings, options: &Options, output: Output) -> anyhow::Result<()> {
    let jobs = match &options.from {
        Some(path) => read_jobs(path, options)?,
        None => vec![options.job(&options.payload)?],
    };
    let ids = Client::connect(settings)?.enqueue_many(jobs)?;
    let result = if options.from.is_some() { json!({ "ids": ids }) } else { json!({ "id": ids[0] }) };
    output.show(&result, || ids.iter().map(|id| format!("{id}\n")).collect())
}

impl Options {
    fn job(&self, payload: &str) -> fusee::Result<NewJob> {
        let mut job = NewJob::from_json(self.job_type.to_string(), payload).priority(self.priority);
        if self.queue != QueueName::default() {
            job = job.queue(self.queue.to_string());
        }
        if let Some(delay) = self.delay {
            job = job.after(delay);
        }
        if let Some(at) = self.at {
            job = job.at(at);
        }
        if let Some(policy) = self.retry.clone() {
            job = job.retry(policy);
        }
        if let Some(key) = self.exclusive.clone() {
            job = if self.strict { job.exclusive_in_strict_order(key) } else { job.exclusive(key) };
        }
        if let Some(key) = self.unique.clone() {
            job = if self.replace { job.unique_replacing(key) } else { job.unique(key) };
        }
        if let Some(key) = self.business_key.clone() {
            job = job.business_key(key);
        }
        if !self.after_all.is_empty() {
            job = job.after_all(self.after_all.iter().copied());
        }
        job = self.metadata.iter().fold(job, |job, (name, value)| job.metadata(name, value));
        job.check().map(|()| job)
    }
}

fn read_jobs(path: &Path, options: &Options) -> anyhow::Result<Vec<NewJob>> {
    let unreadable = |error: io::Error| BadInput(format!("cannot read {}: {error}", path.display()));
    let input: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).map_err(unreadable)?),
    };
    let mut input =
        BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input));
    let (mut jobs, mut line) = (Vec::new(), Vec::new());
    for number in 1.. {
        line.clear();
        if input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            break;
        }
        let place = || format!("{}, line {number}", path.display());
        let text =
            str::from_utf8(&line).map_err(|_| BadInput(format!("{}: the text is not UTF-8", place())))?;
        if !text.trim().is_empty() {
            jobs.push(options.job(text.trim()).with_context(place)?);
        }
    }
    Ok(jobs)
}

fn parse_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("give NAME=VALUE")
}

pub fn parse_time(text: &str) -> Result<DateTime<Utc>, &'static str> {
    text.trim().parse().map_err(|_| "give a date, a time and an offset, such as 2040-01-31T09:00:00+01:00")
}
