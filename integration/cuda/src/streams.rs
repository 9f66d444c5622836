//! Streams, and events in them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use crate::{IS_STREAM, NOT_READY, Status, memory};

type Job = Box<dyn FnOnce() + Send>;
/// It is set once a stream has got this far.
type Mark = Arc<OnceLock<()>>;
type Event = Mutex<Option<Mark>>;
type Callback = unsafe extern "C" fn(usize, Status, *mut c_void);

/// The queue, unless the stream was destroyed, and the mark of its last job.
type Stream = (Option<mpsc::Sender<Job>>, Option<Mark>);

static STREAMS: Mutex<BTreeMap<usize, Stream>> = Mutex::new(BTreeMap::new());

thread_local! {
    static FLUSHES: Cell<usize> = const { Cell::new(0) };
}

/// Gives the mark that follows the job.
pub(crate) fn enqueue(stream: usize, job: impl FnOnce() + Send + 'static) -> Mark {
    let mark = Mark::default();
    let mut streams = STREAMS.lock().unwrap();
    let (queue, last) = streams.entry(stream).or_default();
    let queue = queue.get_or_insert_with(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        thread::spawn(|| {
            IS_STREAM.set(true);
            jobs.into_iter().for_each(|job| job());
        });
        sender
    });
    let reached = Arc::clone(last.insert(Arc::clone(&mark)));
    let job = move || {
        job();
        let _ = reached.set(());
    };
    queue.send(Box::new(job)).expect("its thread lives");
    mark
}

pub(crate) fn synchronize_all() {
    let marks = Vec::from_iter(
        STREAMS
            .lock()
            .unwrap()
            .values()
            .filter_map(|(_, last)| last.clone()),
    );
    marks.iter().for_each(|mark| *mark.wait());
}

/// For the tests: how often this thread has flushed a card's writes.
#[unsafe(no_mangle)]
extern "C" fn imitated_flushes() -> usize {
    FLUSHES.get()
}

fn last_mark(stream: usize) -> Option<Mark> {
    STREAMS.lock().unwrap().get(&stream)?.1.clone()
}

fn query(mark: Option<Mark>) -> Result<(), Status> {
    mark.map_or(Ok(()), |mark| mark.get().copied().ok_or(NOT_READY))
}

fn with_word<T>(address: u64, work: impl FnOnce(&AtomicU64) -> T) -> T {
    memory::with_live([address], 8, |[word]| {
        // SAFETY: it is mapped host memory, which the host uses atomically too.
        work(unsafe { AtomicU64::from_ptr(word.cast()) })
    })
}

calls! {
    fn cuStreamCreate(out: *mut usize, _: c_uint) {
        static HANDLES: AtomicUsize = AtomicUsize::new(16);
        out.write(HANDLES.fetch_add(1, SeqCst));
        Ok(())
    }

    fn cuStreamDestroy_v2(stream: usize) {
        STREAMS.lock().unwrap().retain(|&handle, (queue, last)| {
            queue.take_if(|_| handle == stream);
            queue.is_some() || query(last.clone()).is_err()
        });
        Ok(())
    }

    fn cuStreamQuery(stream: usize) {
        query(last_mark(stream))
    }

    fn cuStreamSynchronize(stream: usize) {
        last_mark(stream).inspect(|mark| *mark.wait());
        Ok(())
    }

    fn cuCtxSynchronize() {
        synchronize_all();
        Ok(())
    }

    fn cuStreamAddCallback(stream: usize, callback: Callback, data: *mut c_void, _: c_uint) {
        let data = data.expose_provenance();
        enqueue(stream, move || callback(stream, 0, ptr::with_exposed_provenance_mut(data)));
        Ok(())
    }

    fn cuStreamWriteValue64_v2(stream: usize, address: u64, value: u64, _: c_uint) {
        enqueue(stream, move || with_word(address, |word| word.store(value, SeqCst)));
        Ok(())
    }

    fn cuStreamWaitValue64_v2(stream: usize, address: u64, value: u64, _: c_uint) {
        enqueue(stream, move || {
            while with_word(address, |word| word.load(SeqCst).wrapping_sub(value).cast_signed() < 0) {
                thread::sleep(Duration::from_micros(200));
            }
        });
        Ok(())
    }

    fn cuEventCreate(out: *mut *mut Event, _: c_uint) {
        out.write(Box::into_raw(Box::default()));
        Ok(())
    }

    fn cuEventDestroy_v2(event: *mut Event) {
        drop(Box::from_raw(event));
        Ok(())
    }

    fn cuEventQuery(event: *const Event) {
        query((*event).lock().unwrap().clone())
    }

    fn cuFlushGPUDirectRDMAWrites(_: c_uint, _: c_uint) {
        FLUSHES.set(FLUSHES.get() + 1);
        Ok(())
    }

    fn cuEventRecord(event: *const Event, stream: usize) {
        *(*event).lock().unwrap() = last_mark(stream);
        Ok(())
    }

    fn cuStreamWaitEvent(stream: usize, event: *const Event, _: c_uint) {
        if let Some(mark) = (*event).lock().unwrap().clone().filter(|mark| mark.get().is_none()) {
            enqueue(stream, move || *mark.wait());
        }
        Ok(())
    }
}
