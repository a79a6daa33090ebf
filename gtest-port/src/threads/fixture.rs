//! Shared workers, a small executor, and a way to see that threads sleep.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Buffer, Endpoint, Outcome, SharedWorker, Transport, Worker};

use crate::harness::{Driven, Run};
use crate::protocol::fixture::context;

/// The same run with no spinning before a sleep, so that every wait takes the path with the races.
pub fn sleepy(run: &Run) -> Run {
    run.with("RUCX_SPIN_TIME", "0")
}

/// A plain worker that can sleep.
pub fn sleeper(run: &Run) -> Worker {
    context(run).worker().wakeup(true).build().unwrap()
}

/// A length that goes by rendezvous, and takes many frames where it is not copied at once.
pub fn long(run: &Run) -> usize {
    if run.transport == Transport::Sim { 300_000 } else { 2_000_000 }
}

/// A shared worker, and its endpoint to another.
#[derive(Clone)]
pub struct Side {
    pub worker: SharedWorker,
    pub peer: Endpoint,
}

impl Side {
    /// Two sides, each on a context of its own.
    pub fn pair(run: &Run) -> [Self; 2] {
        let workers = [(); 2].map(|()| context(run).worker().build_shared().unwrap());
        let addresses = workers.each_ref().map(|worker| worker.lock().address());
        [0, 1].map(|side| Self {
            worker: workers[side].clone(),
            peer: workers[side].lock().connect(&addresses[1 - side]).unwrap(),
        })
    }

    pub fn send(&self, tag: u64, bytes: Vec<u8>) {
        let request = self.worker.lock().tag_send(self.peer, tag, bytes);
        self.worker.wait(request).result.unwrap();
    }

    pub fn receive(&self, tag: u64) -> Vec<u8> {
        let request = self.worker.lock().tag_recv(tag, any_length());
        bytes(self.worker.wait(request))
    }

    pub async fn send_async(&self, tag: u64, bytes: Vec<u8>) {
        self.worker.post(|worker| worker.tag_send(self.peer, tag, bytes)).await.result.unwrap();
    }

    pub async fn receive_async(&self, tag: u64) -> Vec<u8> {
        bytes(self.worker.post(|worker| worker.tag_recv(tag, any_length())).await)
    }
}

pub fn any_length() -> Buffer {
    Buffer::growing(Vec::new(), 1 << 30)
}

/// What a receive got, which must have succeeded.
#[track_caller]
pub fn bytes(outcome: Outcome) -> Vec<u8> {
    outcome.into_result().unwrap().buffer.into_vec().unwrap()
}

/// Waits until the other threads of this process use under 1% of a core between them.
#[track_caller]
pub fn await_sleep() {
    const SPELL: Duration = Duration::from_millis(20);
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap();
    let others = || read(ClockId::ProcessCPUTime).saturating_sub(read(ClockId::ThreadCPUTime));
    ().until("the other threads to sleep", |()| {
        let before = others();
        thread::sleep(SPELL);
        others().saturating_sub(before) < SPELL / 100
    });
}

/// The directories of this process's threads. The kernel's listing may skip one while another ends, so it counts only if
/// their number has stayed the same.
pub fn thread_directories() -> Vec<PathBuf> {
    const TASKS: &str = "/proc/self/task";
    let count = || std::fs::metadata(TASKS).unwrap().nlink();
    ().wait_for("a whole list of threads", |()| {
        let before = count();
        let listed = std::fs::read_dir(TASKS).unwrap().map(|task| task.unwrap().path()).collect();
        (count() == before).then_some(listed)
    })
}

/// How many threads of this process have this name.
pub fn threads_named(name: &str) -> usize {
    let names = thread_directories().into_iter().filter_map(|task| std::fs::read_to_string(task.join("comm")).ok());
    names.filter(|found| found.trim_end() == name).count()
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The least that an executor can be: it knows nothing of descriptors or timers.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (std::pin::pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

/// Polls a future once, for a task that nobody will poll again.
pub fn poll_once<T>(future: &mut (impl Future<Output = T> + Unpin)) -> Poll<T> {
    std::pin::Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

pub fn is_readable(worker: &Worker) -> bool {
    let descriptor = worker.descriptor().unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())).unwrap() > 0
}

pub fn arm_idle(worker: &mut Worker) {
    worker.until("an armed and quiet descriptor", |worker| worker.arm().unwrap() && !is_readable(worker));
}
