//! The signals that ask a long-running command to stop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Records whether SIGTERM, SIGINT or SIGHUP has arrived. A second SIGTERM or SIGINT ends the process at once.
#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn watch() -> io::Result<Self> {
        let (is_requested, next_ends_process) = (Arc::<AtomicBool>::default(), Arc::<AtomicBool>::default());
        for signal in [SIGTERM, SIGINT] {
            flag::register_conditional_shutdown(signal, 1, next_ends_process.clone())?;
            flag::register(signal, next_ends_process.clone())?;
            flag::register(signal, is_requested.clone())?;
        }
        // SIGHUP never counts towards the second signal that ends the process, because systemd may send it together
        // with SIGTERM. If SIGHUP is ignored, as under `nohup`, it stays ignored.
        if !is_ignored(SIGHUP) {
            flag::register(SIGHUP, is_requested.clone())?;
        }
        // Handle SIGXFSZ, so that a write beyond the file size limit returns an error instead of killing the process.
        flag::register(SIGXFSZ, Arc::default())?;
        Ok(Self(is_requested))
    }

    pub fn wait_or(&self, mut is_over: impl FnMut() -> bool) {
        while !(self.is_requested() || is_over()) {
            std::thread::sleep(CHECK_INTERVAL);
        }
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

#[expect(unsafe_code)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only writes the current one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
