//! Many peers of one worker. They live in other processes, so that this one's growth is the worker's.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use ucp::{Address, Context, Endpoint, Settings, Worker};

use crate::common::{TAG, buffer_of, round_trips, settings, status};

/// A peer has several descriptors of its own, so a process holds only so many.
const PER_PROCESS: usize = 500;
const PATIENCE: Duration = Duration::from_secs(60);

/// Connected peers, which make no further call.
pub struct Crowd {
    processes: Vec<Child>,
    endpoints: Vec<Endpoint>,
    /// The time from the first peer of each process to its last, which leaves out the making of their workers.
    connecting: Duration,
}

impl Crowd {
    /// Has `count` peers make one round trip each with `worker`.
    pub fn gather(worker: &mut Worker, transport: &str, count: usize) -> Result<Self> {
        let (mut crowd, mut address) = (
            Self { processes: Vec::new(), endpoints: Vec::with_capacity(count), connecting: Duration::ZERO },
            worker.address().to_bytes(),
        );
        address.resize(uct::limits::ADDRESS, 0);
        for first in (0..count).step_by(PER_PROCESS) {
            let count = PER_PROCESS.min(count - first);
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["--crowd", &count.to_string()]).env("UCX_TLS", transport).env("UCX_NET_DEVICES", "lo");
            crowd.processes.push(command.stdin(Stdio::piped()).spawn()?);
            crowd
                .processes
                .last_mut()
                .and_then(|child| child.stdin.as_mut())
                .context("no pipe")?
                .write_all(&address)?;
            let mut started = None;
            for _ in 0..count {
                let mut request = worker.tag_recv(TAG, vec![0; 8]);
                let received = worker.wait_until(Some(PATIENCE), |worker| worker.test(&mut request));
                let received = received.context("a peer did not come")?.into_result()?;
                let source = received.source.context("no source")?;
                crowd.endpoints.push(source);
                let request = worker.tag_send(source, TAG, received.buffer);
                buffer_of(worker.wait(request))?;
                started.get_or_insert_with(Instant::now);
            }
            crowd.connecting += started.map_or(Duration::ZERO, |started| started.elapsed());
        }
        Ok(crowd)
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// Ends every peer by SIGKILL, and waits until they are gone.
    pub fn kill(mut self) -> Result<()> {
        Ok(self.processes.iter_mut().try_for_each(Child::kill)?)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        // Waiting closes a child's input, which ends it.
        self.processes.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// The other side of [`Crowd::gather`].
pub fn be(count: usize) -> Result<()> {
    let (mut orders, mut address) = (std::io::stdin(), [0; uct::limits::ADDRESS]);
    orders.read_exact(&mut address)?;
    let (context, address) = (Context::new(Settings::from_env()?)?, Address::from_bytes(&address)?);
    let workers = (0..count).map(|_| context.worker().build()).collect::<Result<Vec<_>, _>>()?;
    let join = |mut worker: Worker| {
        let mut side = worker.connect(&address).map(|endpoint| (worker, endpoint))?;
        round_trips(&mut side, true, 1, vec![0; 8].into()).map(|()| side)
    };
    let _peers = workers.into_iter().map(join).collect::<Result<Vec<_>>>()?;
    Ok(orders.read_to_end(&mut Vec::new()).map(drop)?)
}

/// Private KiB, shared KiB and descriptors.
fn footprint() -> Result<[f64; 3]> {
    let descriptors = std::fs::read_dir("/proc/self/fd")?.count() as f64;
    Ok([status("/proc/self/status", "RssAnon:")?, status("/proc/self/status", "RssShmem:")?, descriptors])
}

/// Measures in a process of its own, whose heap has no room left over to hide the growth.
pub fn measure_apart(transport: &str, count: usize) -> Result<()> {
    let status =
        Command::new(std::env::current_exe()?).arg(format!("--serve={count}")).env("UCX_TLS", transport).status()?;
    ensure!(status.success(), "the worker with {count} {transport} peers ended: {status}");
    Ok(())
}

pub fn measure(transport: &str, count: usize) -> Result<()> {
    let mut worker = Context::new(settings(transport)?)?.worker().build()?;
    let before = footprint()?;
    let crowd = Crowd::gather(&mut worker, transport, count)?;
    let (time, after) = (crowd.connecting / count as u32, footprint()?);
    ensure!(worker.stats().connections == count, "{} peers are connected", worker.stats().connections);
    let [private, shared, descriptors] = [0, 1, 2].map(|index| (after[index] - before[index]) / count as f64);
    println!("{count} {transport} peers, each: {} us to connect and make a round trip;", time.as_micros());
    println!(
        "  {private:.1} KiB private, {shared:.1} KiB shared and {descriptors:.1} descriptors in the worker that serves them"
    );
    Ok(())
}
