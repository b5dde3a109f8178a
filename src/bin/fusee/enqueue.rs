//! `fusee enqueue`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use chrono::{DateTime, Utc};
use fusee::{Client, JobId, JobType, NewJob, QueueName, RetryPolicy, Settings, TenantName};
use serde_json::json;

use crate::output::Output;
use crate::{import, workflows};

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
    #[arg(long, value_name = "TIME", value_parser = fusee::parse_instant)]
    at: Option<DateTime<Utc>>,
    /// The queue
    #[arg(long, default_value_t)]
    queue: QueueName,
    /// The tenant that the job is for. Within a queue and a priority, tenants take turns
    #[arg(long, value_name = "KEY")]
    tenant: Option<TenantName>,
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
    /// Run once the unique key has been quiet for this long, with the last payload
    #[arg(long, value_name = "DURATION", value_parser = fusee::parse_duration)]
    #[arg(requires = "unique", conflicts_with_all = ["delay", "at"])]
    debounce: Option<Duration>,
    /// With --debounce: run this long after the first update even if the key is never quiet
    #[arg(long, value_name = "DURATION", value_parser = fusee::parse_duration, requires = "debounce")]
    longest_wait: Option<Duration>,
    /// A key to search for the job by, such as an order number
    #[arg(long, value_name = "KEY")]
    business_key: Option<String>,
    /// A metadata entry for the job, which a program gets in FUSEE_METADATA
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_entry)]
    metadata: Vec<(String, String)>,
    /// Start once these jobs have finished
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    after_all: Vec<JobId>,
    /// Keep the job's result for `fusee jobs wait`. A program's result is its standard output
    #[arg(long)]
    keep_result: bool,
    /// Wait until the job has ended, and print its result in place of its id
    #[arg(long, conflicts_with = "from")]
    wait: bool,
    /// Give up waiting after this long
    #[arg(long, value_name = "DURATION", value_parser = fusee::parse_duration, requires = "wait")]
    timeout: Option<Duration>,
}

pub fn enqueue(settings: &Settings, options: &Options, output: Output) -> anyhow::Result<()> {
    if let Some(path) = &options.from {
        return import::enqueue_from(path, settings, options, output);
    }
    let job = options.job(&options.payload)?;
    let client = Client::connect(settings)?;
    let id = client.enqueue(job)?;
    if options.wait {
        log::info!("waiting for job {id}");
        return workflows::wait(&client, id, options.timeout, output);
    }
    output.show(&json!({ "id": id }), || format!("{id}\n")).with_context(|| format!("job {id} is stored"))
}

impl Options {
    /// The job that these options describe, with this payload.
    pub fn job(&self, payload: &str) -> fusee::Result<NewJob> {
        let mut job = NewJob::from_json(&self.job_type, payload).priority(self.priority);
        if self.queue != QueueName::default() {
            job = job.queue(&self.queue);
        }
        if let Some(tenant) = &self.tenant {
            job = job.tenant(tenant);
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
            job = match self.debounce {
                Some(quiet) => job.debounce(key, quiet, self.longest_wait),
                None if self.replace => job.unique_replacing(key),
                None => job.unique(key),
            };
        }
        if let Some(key) = self.business_key.clone() {
            job = job.business_key(key);
        }
        if !self.after_all.is_empty() {
            job = job.after_all(self.after_all.iter().copied());
        }
        if self.keep_result || self.wait {
            job = job.keep_result();
        }
        job = self.metadata.iter().fold(job, |job, (name, value)| job.metadata(name, value));
        job.check().map(|()| job)
    }
}

fn parse_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("give NAME=VALUE")
}
