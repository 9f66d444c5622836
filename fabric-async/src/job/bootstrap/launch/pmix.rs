//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve, through the system's library.
//!
//! The types and numbers are those of the PMIx standard's ABI.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use libloading::Library;

use super::exit;
use super::relay::{self, Relay};
use crate::job::bootstrap::joining::ROUNDS;
use crate::job::wire;
use crate::{Error, ErrorKind, Result, background};

const LIBRARY: &str = "libpmix.so.2";
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const GLOBAL_SCOPE: u8 = 3;
const WHOLE_JOB: u32 = u32::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *mut c_char,
    /// The largest member of the real one.
    all: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// The library is never unloaded.
struct Pmix {
    own: Process,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    rounds: AtomicU32,
}

unsafe extern "C" {
    fn free(pointer: *mut c_void);
}

/// Gives this process's rank, the job's size and the exchange, or `None` if PMIx cannot be used.
pub(super) async fn start(limit: Duration) -> Result<Option<(usize, usize, Relay)>> {
    static CLIENT: OnceLock<Option<Pmix>> = OnceLock::new();
    /// Held for all the rounds of one join.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let open = background::unblock(|| {
        // The launcher's other variables may still be enough, as in a container that lacks the library.
        let warn = |error: &Error| tracing::warn!(%error, "the launcher offers PMIx, which cannot be used");
        let client = CLIENT.get_or_init(|| Pmix::open().inspect_err(warn).ok());
        client
            .as_ref()
            .map(|pmix| Result::Ok((pmix, pmix.size()?)))
            .transpose()
    });
    let Some((pmix, size)) =
        background::within(limit, "the launcher's answer over PMIx", open).await??
    else {
        return Ok(None);
    };
    let (turn, (relay, mut rounds)) = (TURN.lock().await, relay::pair());
    background::detach(async move {
        for _ in 0..ROUNDS {
            let own = rounds.next_or_giving_up().await;
            let gathering = background::unblock(move || pmix.gather(&own));
            let outcome = background::within(limit, "some of the ranks", gathering).await;
            let outcome = outcome.and_then(|outcome| outcome);
            let has_failed = outcome.is_err();
            _ = rounds.outcomes.send(outcome);
            if has_failed {
                break;
            }
        }
        drop(turn);
    })?;
    Ok(Some((pmix.own.rank as usize, size, relay)))
}

impl Pmix {
    fn open() -> Result<Self> {
        // SAFETY: the launcher has started this process in order that it load this library.
        let library = unsafe { Library::new(LIBRARY) };
        let library =
            library.map_err(|error| Error::new(ErrorKind::NoLibrary, error.to_string()))?;
        let library = &*Box::leak(Box::new(library));
        let mut own = Process {
            namespace: [0; 256],
            rank: 0,
        };
        // SAFETY: each type is that of the standard's function of that name, and each pointer is valid for its call.
        unsafe {
            let init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int =
                symbol(library, c"PMIx_Init")?;
            let finalize: unsafe extern "C" fn(*const Info, usize) -> c_int =
                symbol(library, c"PMIx_Finalize")?;
            let abort: unsafe extern "C" fn(c_int, *const c_char, *mut Process, usize) -> c_int =
                symbol(library, c"PMIx_Abort")?;
            check("PMIx_Init", init(&raw mut own, ptr::null_mut(), 0))?;
            exit::at_exit(move |ends_job| {
                if ends_job {
                    abort(
                        1,
                        c"the job's group has failed".as_ptr(),
                        ptr::null_mut(),
                        0,
                    );
                }
                finalize(ptr::null(), 0);
            });
            Ok(Self {
                own,
                put: symbol(library, c"PMIx_Put")?,
                commit: symbol(library, c"PMIx_Commit")?,
                fence: symbol(library, c"PMIx_Fence")?,
                get: symbol(library, c"PMIx_Get")?,
                rounds: AtomicU32::new(0),
            })
        }
    }

    fn size(&self) -> Result<usize> {
        // SAFETY: the value has that type.
        self.read(
            WHOLE_JOB,
            c"pmix.job.size",
            UINT32,
            |data| unsafe { data.number } as usize,
        )
    }

    /// It blocks until every rank has called it.
    fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let text = |text: String| CString::new(text).expect("it has no zero");
        let key = text(format!(
            "fabric-async-{}",
            self.rounds.fetch_add(1, Ordering::Relaxed)
        ));
        let own = text(hex::encode(own));
        let mut value = Value {
            kind: STRING,
            data: Data { all: [0; 3] },
        };
        value.data.string = own.as_ptr().cast_mut();
        let mut collects = Info {
            key: [0; 512],
            flags: 0,
            value: Value {
                kind: BOOL,
                data: Data { all: [0; 3] },
            },
        };
        collects.key[..12].copy_from_slice(b"pmix.collect");
        collects.value.data.flag = true;
        // SAFETY: the library copies what it is given. No process stands for the whole job.
        unsafe {
            check(
                "PMIx_Put",
                (self.put)(GLOBAL_SCOPE, key.as_ptr(), &raw mut value),
            )?;
            check("PMIx_Commit", (self.commit)())?;
            check(
                "PMIx_Fence",
                (self.fence)(ptr::null(), 0, &raw const collects, 1),
            )?;
        }
        // SAFETY: the value has that type, and its string is ours to free.
        let decode = |data: &Data| unsafe {
            let bytes = (!data.string.is_null())
                .then(|| hex::decode(CStr::from_ptr(data.string).to_bytes()).ok());
            free(data.string.cast());
            bytes
                .flatten()
                .ok_or_else(|| wire::malformed("its entry in PMIx is not ours"))
        };
        let of_rank = |rank: usize| {
            let bytes = self
                .read(rank as u32, &key, STRING, decode)
                .and_then(|bytes| bytes);
            bytes.map_err(|error| wire::about(format_args!("rank {rank}"), &error))
        };
        (0..self.size()?).map(of_rank).collect()
    }

    fn read<T>(
        &self,
        rank: u32,
        key: &CStr,
        kind: u16,
        take: impl FnOnce(&Data) -> T,
    ) -> Result<T> {
        let (process, mut value) = (Process { rank, ..self.own }, ptr::null_mut());
        // SAFETY: on success the library gives a value from `malloc`, which is ours to free.
        unsafe {
            check(
                "PMIx_Get",
                (self.get)(
                    &raw const process,
                    key.as_ptr(),
                    ptr::null(),
                    0,
                    &raw mut value,
                ),
            )?;
            let taken = value
                .as_ref()
                .filter(|value| value.kind == kind)
                .map(|value| take(&value.data));
            free(value.cast());
            taken.ok_or_else(|| wire::malformed(format!("PMIx has another type for {key:?}")))
        }
    }
}

/// # Safety
///
/// `T` must be the type of a pointer to that function.
unsafe fn symbol<T: Copy>(library: &'static Library, name: &CStr) -> Result<T> {
    // SAFETY: passed on from the caller.
    let symbol = unsafe { library.get::<T>(name.to_bytes_with_nul()) };
    symbol
        .map(|symbol| *symbol)
        .map_err(|error| Error::new(ErrorKind::NoLibrary, error.to_string()))
}

fn check(call: &str, status: c_int) -> Result<()> {
    let failed = || {
        Error::new(
            ErrorKind::ConnectionLost,
            format!("{call} failed with the status {status}"),
        )
    };
    (status == 0).then_some(()).ok_or_else(failed)
}
