//! A program as a handler: the payload on its standard input, its exit status as the outcome, and its standard
//! output as the result if someone waits for that.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use chrono::SecondsFormat;
use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::executor::state::{Attempt, Returned, StopReason};
use crate::job::payload;

const STOP_CHECK: Duration = Duration::from_millis(20);
/// The time from SIGTERM to SIGKILL. It must be shorter than shutdown's grace, or the job could not be freed in time.
const TERMINATION_GRACE: Duration = Duration::from_secs(1);
/// The signals with which a service manager or a terminal stops the engine and its programs together.
const STOP_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::HUP];
/// How long after a program died of a stop signal a shutdown may begin, and still count as the cause.
const SHUTDOWN_AFTER_SIGNAL: Duration = Duration::from_secs(2);
/// The same for any other exit status, which a program that traps the signal may choose. It is short because it holds
/// a thread after every ordinary failure.
const SHUTDOWN_AFTER_EXIT: Duration = Duration::from_millis(200);
/// How long to wait for the rest of an output, which a process that the program left behind may keep open.
const OUTPUT_WAIT: Duration = Duration::from_millis(200);
const ERROR_TAIL_BYTES: usize = 16 << 10;

pub(crate) fn run(words: &[String], payload: String, attempt: &Attempt) -> Returned {
    let mut group =
        Group::start().map_err(|error| format!("cannot start /bin/sh to watch over the program: {error}"))?;
    let lease = &attempt.lease;
    let mut child = group
        .watch(&mut command(&words[0]))
        .args(&words[1..])
        .env("FUSEE_JOB_ID", lease.token.id.to_string())
        .env("FUSEE_IDEMPOTENCY_KEY", lease.identity().idempotency_key().to_string())
        .env("FUSEE_ATTEMPT", attempt.number().to_string())
        .env("FUSEE_SCHEDULED_AT", lease.scheduled_at().to_rfc3339_opts(SecondsFormat::AutoSi, true))
        .env("FUSEE_TENANT", lease.tenant.as_ref().map_or("", |tenant| tenant.as_str()))
        .env("FUSEE_METADATA", lease.metadata.as_deref().unwrap_or("{}"))
        .stdin(Stdio::piped())
        .stdout(if lease.stored_flags.is_awaited() { Stdio::piped() } else { Stdio::inherit() })
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| format!("cannot start {}: {error}", words[0]))?;

    group.id = Some(Pid::from_child(&child));

    let (mut input, errors) = (child.stdin.take().expect("piped"), child.stderr.take().expect("piped"));
    // One byte more than a result may have is enough to refuse it.
    let output = child.stdout.take().map(|output| Tail::of(output, payload::MAX_BYTES + 1)).transpose()?;
    let errors = Tail::of(errors, ERROR_TAIL_BYTES)?;
    let exit = in_background(move || child.wait())?;
    // A program need not read its input, so a closed pipe is no error. The newline is for those that read a line.
    in_background(move || input.write_all(payload.as_bytes()).and_then(|()| input.write_all(b"\n")))?;

    let ending = wait(&exit, &group, attempt)?;
    if ending.is_ok_and(|status| status.success()) {
        group.id = None;
        return output.map(|output| payload::encode_value(&output.into_text())).transpose();
    }
    drop(group);
    let errors = errors.into_text();
    if let Ok(status) = ending
        && shutdown_window(status).is_some_and(|window| attempt.excuse_if_shutdown_begins(window))
    {
        log::info!(
            "the program of job {} ended at shutdown ({status}), which spends no attempt",
            lease.token.id
        );
    }
    let headline = ending.map_or_else(|reason| reason.to_string(), |status| status.to_string());
    Err(match errors.trim() {
        "" => headline.into(),
        errors => format!("{errors} ({headline})").into(),
    })
}

/// How long to wait for a shutdown that would explain this failure. systemd signals every process of a service in no
/// set order, so a program can end before the engine has heard. `None` is a crash, which no shutdown explains.
fn shutdown_window(status: ExitStatus) -> Option<Duration> {
    // Shells and the JVM report a signal as the exit status 128 plus its number.
    let signal = status.signal().or(status.code().map(|code| code - 128));
    if STOP_SIGNALS.iter().any(|stop| Some(stop.as_raw()) == signal) {
        Some(SHUTDOWN_AFTER_SIGNAL)
    } else {
        status.code().map(|_| SHUTDOWN_AFTER_EXIT)
    }
}

/// Waits for the program, and ends it if the attempt must stop. A program that was told to stop has not finished its
/// job, whatever status it then exits with.
fn wait(
    exit: &Receiver<io::Result<ExitStatus>>,
    group: &Group,
    attempt: &Attempt,
) -> io::Result<Result<ExitStatus, StopReason>> {
    loop {
        match exit.recv_timeout(STOP_CHECK) {
            Ok(status) => return status.map(Ok),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(io::Error::other("the program's status is lost"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        if let Some(reason) = attempt.stop_reason() {
            group.signal(Signal::TERM);
            if exit.recv_timeout(TERMINATION_GRACE).is_err() {
                group.signal(Signal::KILL);
                let _ = exit.recv();
            }
            return Ok(Err(reason));
        }
    }
}

/// The process group that a program leads, which dies with the engine even on SIGKILL.
///
/// A shell waits on a pipe from this process, and kills the group when the pipe closes. It never sees the command.
struct Group {
    guardian: Child,
    /// The group to kill on drop. It is `None` before the program starts, and after a success, so that processes which
    /// the program meant to leave running survive.
    id: Option<Pid>,
}

impl Group {
    fn start() -> io::Result<Self> {
        let guardian = command("/bin/sh")
            .args(["-c", "trap '' TERM HUP INT; read id || exit; read _; kill -KILL -$id"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { guardian, id: None })
    }

    /// Has the program's process send its own id to the guardian before the program starts. If this process sent it
    /// afterwards and was killed in between, the program would live on.
    #[expect(unsafe_code)]
    fn watch<'a>(&self, program: &'a mut Command) -> &'a mut Command {
        let pipe = self.guardian.stdin.as_ref().expect("piped").as_raw_fd();
        // SAFETY: the pipe stays open until after the spawn. Between fork and exec this formats a number on the stack
        // and makes two system calls, so it takes no lock and allocates nothing.
        unsafe {
            program.pre_exec(move || {
                let mut line = io::Cursor::new([0; 16]);
                writeln!(line, "{}", std::process::id())?;
                rustix::io::write(BorrowedFd::borrow_raw(pipe), &line.get_ref()[..line.position() as usize])?;
                Ok(())
            })
        }
    }

    fn signal(&self, signal: Signal) {
        self.id.into_iter().for_each(|id| _ = kill_process_group(id, signal));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.guardian.kill();
        // `wait` closes the pipe first, which must not reach a guardian that is still alive.
        let pipe = self.guardian.stdin.take();
        let _ = self.guardian.wait();
        drop(pipe);
    }
}

#[cfg(not(all(feature = "mysql", target_os = "linux")))]
fn command(program: &str) -> Command {
    Command::new(program)
}

/// libmariadb's sockets survive `exec`, which would hand the engine's sessions to every program.
#[cfg(all(feature = "mysql", target_os = "linux"))]
#[expect(unsafe_code)]
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    // SAFETY: between fork and exec this makes one system call, which only marks descriptors.
    unsafe {
        command.pre_exec(|| {
            libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(())
        })
    };
    command
}

fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<Receiver<T>> {
    let (done, result) = crossbeam_channel::bounded(1);
    std::thread::Builder::new().name("fusee-program".to_owned()).spawn(move || drop(done.send(work())))?;
    Ok(result)
}

/// The end of what a program writes to one of its outputs.
struct Tail {
    pipe: Arc<File>,
    bytes: Arc<Mutex<VecDeque<u8>>>,
    closed: Receiver<()>,
}

impl Tail {
    fn of(output: impl Into<OwnedFd>, most: usize) -> io::Result<Self> {
        let bytes = Arc::<Mutex<VecDeque<_>>>::default();
        let pipe = Arc::new(File::from(output.into()));
        let (mut output, tail, mut buffer) = (pipe.clone(), bytes.clone(), [0; 8192]);
        let closed = in_background(move || {
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                let mut tail = tail.lock();
                tail.extend(&buffer[..length]);
                let excess = tail.len().saturating_sub(most);
                tail.drain(..excess);
            }
        })?;
        Ok(Self { pipe, bytes, closed })
    }

    fn into_text(self) -> String {
        // Once no process can write any more, the reader is waited for however late it is, or a result would be cut short.
        let mut hang_up = [PollFd::new(&self.pipe, PollFlags::IN)];
        if self.closed.recv_timeout(OUTPUT_WAIT).is_err()
            && rustix::event::poll(&mut hang_up, Some(&Timespec::default())).is_ok()
            && hang_up[0].revents().contains(PollFlags::HUP)
        {
            let _ = self.closed.recv();
        }
        String::from_utf8_lossy(self.bytes.lock().make_contiguous()).into_owned()
    }
}
