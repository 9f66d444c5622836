//! Tells the launcher how this rank has ended, when its process exits.
//!
//! Until then the launcher counts the rank as running, and ends the job if it is killed.

use std::ffi::{c_int, c_void};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;

use crate::job::Group;
use crate::job::group::health::Health;
use crate::process::{before_exit, is_forked_child};

/// How long a failed rank waits for the launcher to read each of its outputs.
const OUTPUT_LIMIT: Duration = Duration::from_secs(2);

struct Launcher {
    /// It is told whether to end the whole job.
    farewell: Option<Box<dyn FnOnce(bool) + Send>>,
    has_joined: bool,
    /// The group that is the launcher's job, and this rank's number in it.
    job: Option<(Arc<Health>, usize)>,
    status: c_int,
}

pub(super) fn at_exit(farewell: impl FnOnce(bool) + Send + 'static) {
    static REGISTER: Once = Once::new();
    lock().farewell = Some(Box::new(farewell));
    REGISTER.call_once(|| {
        before_exit(|_| {
            if !lock().has_joined {
                say_farewell();
            }
        });
    });
}

/// This group is the launcher's whole job.
#[allow(unsafe_code)]
pub(super) fn follow(group: &Group) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn note_status(status: c_int, _: *mut c_void) {
        if !is_forked_child() {
            lock().status = status;
        }
    }
    let mut launcher = lock();
    launcher.job = Some(job_of(group));
    if !std::mem::replace(&mut launcher.has_joined, true) {
        // Being registered after the group's own, this hook follows the delivery of its messages.
        before_exit(|_| say_farewell());
        // SAFETY: the handler is a plain function that ignores its argument. As the latest, it runs before the hooks.
        unsafe { on_exit(note_status, std::ptr::null_mut()) };
    }
}

/// If `old` was the job, that goes on as `new`, or without this rank.
pub(crate) fn replace_job(old: &Group, new: Option<&Group>) {
    let is_old = |(health, _): &(Arc<Health>, _)| Arc::ptr_eq(health, &old.shared().health);
    let mut launcher = lock();
    if launcher.job.as_ref().is_some_and(is_old) {
        launcher.job = new.map(job_of);
    }
}

fn job_of(group: &Group) -> (Arc<Health>, usize) {
    (Arc::clone(&group.shared().health), group.rank())
}

fn say_farewell() {
    let mut launcher = lock();
    if let Some(farewell) = launcher.farewell.take() {
        let ends_job =
            |(health, rank): &(Arc<Health>, _)| health.should_end_job(*rank, launcher.status);
        let ends_job = launcher.job.as_ref().is_some_and(ends_job);
        if ends_job {
            wait_until_read(io::stdout());
            wait_until_read(io::stderr());
        }
        farewell(ends_job);
    }
}

/// MPICH discards the output that is still in the pipe when it ends a job, and that says why the rank failed.
/// A pipe has no event for becoming empty.
fn wait_until_read(output: impl AsFd) {
    let is_pipe = fstat(&output).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_fifo());
    let deadline = Instant::now() + OUTPUT_LIMIT;
    while is_pipe && ioctl_fionread(&output).is_ok_and(|len| len > 0) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

fn lock() -> MutexGuard<'static, Launcher> {
    static LAUNCHER: Mutex<Launcher> = Mutex::new(Launcher {
        farewell: None,
        has_joined: false,
        job: None,
        status: 0,
    });
    LAUNCHER.lock().unwrap_or_else(PoisonError::into_inner)
}
