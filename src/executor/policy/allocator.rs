//! Makes glibc's allocator give freed payloads back to the system.
//!
//! Once glibc has freed a large block, it serves blocks of that size from the arena of whichever thread asks, and keeps
//! them there when they are freed. Every worker that has had a large payload then holds on to that much memory, and
//! the process grows to several times the bound on payloads. A fixed threshold turns that behaviour off.

use crate::job::payload::LARGE_BYTES;

/// Fixes the threshold if such blocks are large. It applies to the whole process, so an application with only small
/// payloads keeps its allocator as it was.
pub(crate) fn expect_blocks_of(bytes: usize) {
    static FIXED: std::sync::Once = std::sync::Once::new();
    if bytes >= LARGE_BYTES {
        FIXED.call_once(fix_threshold);
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
fn fix_threshold() {
    for parameter in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes no pointer. It sets numbers that glibc itself adjusts while other threads allocate.
        unsafe { libc::mallopt(parameter, LARGE_BYTES as libc::c_int) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn fix_threshold() {}
