//! The flags of one test. The client sends them to the server, and both check them.

use std::ops::{Deref, Range};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::catalog::{Api, Definition, Operation, Pattern, Test};

/// The longest message, with the gaps of `-i`.
pub const MAX_SIZE: usize = 4 << 30;
const MAX_ENTRIES: usize = 65_536;
const MAX_WINDOW: usize = 1 << 20;
const MAX_THREADS: usize = 256;
const MAX_HEADER: usize = 1 << 20;

/// A value of `-D`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Short,
    Shortiov,
    Bcopy,
    Zcopy,
    Contig,
    Iov,
}

impl Layout {
    fn api(self) -> Api {
        if matches!(self, Self::Contig | Self::Iov) { Api::Ucp } else { Api::Uct }
    }
}

/// A value of `-M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum ThreadMode {
    Single,
    Serialized,
    Multi,
}

/// A value of `-r`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum StreamMode {
    Recv,
    RecvData,
}

/// A value of `-E`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum WaitMode {
    Poll,
    Sleep,
}

/// The entries of `-s`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes(pub Vec<usize>);

/// The flags that a line of a batch file may have.
#[derive(Args, Clone, Debug, Serialize, Deserialize)]
#[command(next_help_heading = "Tests")]
pub struct Params {
    /// The test to run
    #[arg(short = 't', value_name = "TEST", ignore_case = true)]
    pub test: Option<Test>,
    /// Message size, or the entries of one scattered message: 64k, or 16,48,8192, or 1024:16
    #[arg(short = 's', value_name = "SIZES", default_value = "8", value_parser = sizes)]
    pub sizes: Sizes,
    /// Distance between the starts of entries; 0 puts them side by side
    #[arg(short = 'i', value_name = "BYTES", default_value = "0", value_parser = size)]
    pub stride: usize,
    /// Iterations; 0 is unlimited [default: 1000000]
    #[arg(short = 'n', value_name = "N")]
    pub iterations: Option<u64>,
    /// Stop after about this long
    #[arg(long, value_name = "S")]
    pub seconds: Option<f64>,
    /// Most warm-up iterations; warm-up also ends after 100 ms
    #[arg(short = 'w', value_name = "N", default_value_t = 10_000)]
    pub warmup: u64,
    /// Outstanding operations; 0 is the test's default, 1 or 32
    #[arg(short = 'O', value_name = "N", default_value_t = 0)]
    pub outstanding: usize,
    /// UCT: short, shortiov, bcopy or zcopy. UCP: contig or iov, or one for each side as SEND,RECV
    #[arg(short = 'D', value_name = "LAYOUT", value_delimiter = ',', action = clap::ArgAction::Set)]
    #[arg(ignore_case = true, hide_possible_values = true)]
    pub layouts: Vec<Layout>,
    /// Active message header. UCT: part of the message, default 8. UCP: extra, default 0
    #[arg(short = 'H', value_name = "BYTES", value_parser = size)]
    pub header: Option<usize>,
    /// The percentile to report
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0)]
    pub rank: f64,
    /// Check every byte that is moved
    #[arg(short = 'V')]
    pub validate: bool,
    /// Use ordinary heap memory, not memory from the library
    #[arg(long)]
    pub heap: bool,
    /// Leave the buffers' pages to be mapped on first use
    #[arg(short = 'B')]
    pub lazy_pages: bool,
    /// Make no progress calls at the target of one-sided operations
    #[arg(short = 'o')]
    pub passive: bool,
    /// Memory types of the two sides: host or cuda
    #[arg(short = 'm', value_name = "SEND[,RECV]", default_value = "host")]
    pub memory: String,

    /// Transport: shm (posix), tcp, self or verbs; cma is shm with --heap
    #[arg(short = 'x', value_name = "TRANSPORT", help_heading = "UCT tests")]
    pub transport: Option<String>,
    /// Device: memory, or a network device
    #[arg(short = 'd', value_name = "DEVICE", help_heading = "UCT tests")]
    pub device: Option<String>,
    /// Flow-control window of am_bw
    #[arg(short = 'W', value_name = "N", default_value_t = 127, help_heading = "UCT tests")]
    pub flow_window: u64,
    /// Async mode; the three thread modes are one here
    #[arg(short = 'A', value_name = "MODE", default_value = "thread", help_heading = "UCT tests", ignore_case = true)]
    #[arg(value_parser = ["thread", "thread_spinlock", "thread_mutex", "signal"], hide_possible_values = true)]
    pub async_mode: String,

    /// Threads on each side, each with a worker of its own
    #[arg(short = 'T', value_name = "N", default_value_t = 1, value_parser = threads, help_heading = "UCP tests")]
    pub threads: usize,
    /// With multi, every call goes through a shared worker's lock
    #[arg(short = 'M', value_name = "MODE", default_value = "serialized", help_heading = "UCP tests")]
    #[arg(ignore_case = true)]
    pub thread_mode: ThreadMode,
    /// Receive with a wildcard tag
    #[arg(short = 'C', help_heading = "UCP tests")]
    pub wildcard: bool,
    /// Probe before each receive, so that every message is unexpected
    #[arg(short = 'U', help_heading = "UCP tests")]
    pub unexpected: bool,
    /// Receive streams by request, or take what has arrived
    #[arg(short = 'r', value_name = "MODE", default_value = "recv", help_heading = "UCP tests", ignore_case = true)]
    pub stream_mode: StreamMode,
    /// Let workers sleep
    #[arg(short = 'I', help_heading = "UCP tests")]
    pub wakeup: bool,
    /// How to wait; sleep implies -I
    #[arg(short = 'E', value_name = "MODE", default_value = "poll", help_heading = "UCP tests", ignore_case = true)]
    pub wait_mode: WaitMode,
    /// Peer error handling, which is always on; -efailover outlasts a failed rail
    #[arg(short = 'e', value_name = "MODE", help_heading = "UCP tests", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "peer", value_parser = ["none", "peer", "failover"], hide_possible_values = true)]
    pub error_mode: Option<String>,
    /// Register the buffers beforehand, which is always done
    #[arg(short = 'z', help_heading = "UCP tests")]
    pub registered: bool,
    /// Copy each active message into the receive buffer
    #[arg(short = 'y', help_heading = "UCP tests")]
    pub copy_messages: bool,

    /// Send one wrong byte in this iteration, counted from 1 with the warm-up, to see -V fail
    #[arg(long, value_name = "N", help_heading = "Checking the benchmark")]
    pub corrupt: Option<u64>,
    /// Slow the receiver of a one-way message test to this many MB/s
    #[arg(long, value_name = "MB/S", help_heading = "Checking the benchmark")]
    pub receive_rate: Option<f64>,

    #[command(flatten)]
    #[serde(skip)]
    absent: Absent,
    /// Settings that both sides use in place of their environment's.
    #[arg(skip)]
    pub settings: Vec<(String, String)>,
}

/// Flags of `ucx_perftest` that are only here to be refused by name.
#[derive(Args, Clone, Debug, Default)]
struct Absent {
    #[arg(short = 'a', hide = true)]
    accelerator: Option<String>,
    #[arg(short = 'L', hide = true)]
    cooperation: Option<String>,
    #[arg(short = 'F', hide = true)]
    gpu_window: Option<String>,
    #[arg(short = 'Y', hide = true)]
    channel: Option<String>,
    #[arg(short = 'g', long, hide = true)]
    daemon_local: Option<String>,
    #[arg(short = 'G', long, hide = true)]
    daemon_remote: Option<String>,
}

/// Reads a number of bytes, with an optional K, M or G.
pub fn size(text: &str) -> Result<usize> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.trim_end_matches(char::is_alphabetic);
    let shift = match &lower[digits.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => bail!("expected a size such as 512, 64k or 1M"),
    };
    let number: usize = digits.trim().parse().ok().context("expected a size such as 512, 64k or 1M")?;
    number.checked_mul(1 << shift).filter(|&size| size <= MAX_SIZE).context("the limit is 4G")
}

fn sizes(text: &str) -> Result<Sizes> {
    let mut entries = Vec::new();
    for entry in text.split(',') {
        let (entry, count) = entry.split_once(':').unwrap_or((entry, "1"));
        let count = count.trim().parse().ok().filter(|&count| count > 0).context("expected SIZE:COUNT, from 1 up")?;
        ensure!(count <= MAX_ENTRIES - entries.len(), "the limit is {MAX_ENTRIES} entries");
        entries.extend(std::iter::repeat_n(size(entry)?, count));
    }
    Ok(Sizes(entries))
}

fn threads(text: &str) -> Result<usize> {
    ensure!(!text.contains(':'), "blocks are for tests in GPU kernels, which rucx does not have");
    Ok(text.trim().parse()?)
}

/// Parameters that have been checked, with their defaults filled in.
#[derive(Clone, Debug)]
pub struct Job {
    pub params: Params,
    pub definition: Definition,
    /// The bytes of one message.
    pub size: usize,
    pub window: usize,
    pub header_size: usize,
    pub send_layout: Layout,
    pub receive_layout: Layout,
    /// Whether what is sent from, and what is received into, is GPU memory.
    pub on_gpu: [bool; 2],
    /// The most iterations to measure.
    pub limit: u64,
}

impl Deref for Job {
    type Target = Params;

    fn deref(&self) -> &Params {
        &self.params
    }
}

impl Params {
    /// Checks that the flags make a test.
    pub fn check(mut self) -> Result<Job> {
        // UCX's cma works on ordinary memory, so mapped memory would be no fair comparison.
        self.heap |= self.transport.as_ref().is_some_and(|name| name.trim().eq_ignore_ascii_case("cma"));
        let definition = self.test.context("name a test with -t; -h lists them")?.definition();
        self.refuse_what_is_absent()?;
        self.check_ranges()?;
        let (default_layout, default_header) =
            if definition.api == Api::Uct { (Layout::Short, 8) } else { (Layout::Contig, 0) };
        let layout = |side| self.layouts.get(side).copied().filter(|layout: &Layout| layout.api() == definition.api);
        let [first, second] = [0, 1].map(|side| layout(side).unwrap_or(default_layout));
        // The far side of a put or a get is one range, and so is what `recv_data` fills.
        let (send_layout, receive_layout) = match (definition.api, definition.operation) {
            (Api::Ucp, Operation::Get) => (default_layout, first),
            (Api::Ucp, Operation::Stream) if self.stream_mode == StreamMode::RecvData => (first, default_layout),
            (Api::Ucp, operation) if !operation.is_one_sided() => (first, second),
            _ => (first, default_layout),
        };
        let job = Job {
            definition,
            size: self.sizes.0.iter().sum(),
            window: if self.outstanding == 0 { definition.window } else { self.outstanding },
            header_size: self.header.unwrap_or(default_header),
            send_layout,
            receive_layout,
            on_gpu: self.memory_types(definition.operation)?,
            limit: match self.iterations {
                None if self.seconds.is_none() => 1_000_000,
                None | Some(0) => u64::MAX,
                Some(iterations) => iterations,
            },
            params: self,
        };
        job.check_combination()?;
        Ok(job)
    }

    fn refuse_what_is_absent(&self) -> Result<()> {
        let Absent { accelerator, cooperation, gpu_window, channel, daemon_local, daemon_remote } = &self.absent;
        for (flag, value) in [("-a", accelerator), ("-L", cooperation), ("-F", gpu_window), ("-Y", channel)] {
            ensure!(value.is_none(), "{flag} is for tests in GPU kernels, which rucx does not have");
        }
        for (flag, value) in [("-g", daemon_local), ("-G", daemon_remote)] {
            ensure!(value.is_none(), "{flag} names an offload daemon, which rucx does not have");
        }
        ensure!(!self.async_mode.eq_ignore_ascii_case("signal"), "-A signal: rucx installs no signal handlers");
        Ok(())
    }

    /// As in UCX, the first type of `-m` is that of the side that starts an operation, and so of a get's destination.
    fn memory_types(&self, operation: Operation) -> Result<[bool; 2]> {
        let is_gpu = |name: &str| match &*name.trim().to_ascii_lowercase() {
            "host" => Ok(false),
            "cuda" => Ok(true),
            _ => bail!("-m {}: expected host or cuda, or one for each side as SEND,RECV", self.memory),
        };
        let (first, second) = self.memory.split_once(',').unwrap_or((&self.memory, &self.memory));
        let (first, second) = (is_gpu(first)?, is_gpu(second)?);
        Ok(if operation == Operation::Get { [second, first] } else { [first, second] })
    }

    fn check_ranges(&self) -> Result<()> {
        let entries = &self.sizes.0;
        ensure!((1..=MAX_ENTRIES).contains(&entries.len()), "-s takes 1 to {MAX_ENTRIES} entries");
        let extent = entries.iter().fold(0, |sum: usize, &entry| sum.saturating_add(entry.max(self.stride)));
        ensure!(extent <= MAX_SIZE, "-s and -i make a message of {extent} bytes; the limit is 4G");
        let overlap = entries.len() > 1 && self.stride > 0 && entries.iter().any(|&entry| entry > self.stride);
        ensure!(!overlap, "-i {} is less than an entry of -s, so entries would overlap", self.stride);
        ensure!(self.outstanding <= MAX_WINDOW, "-O {}: the limit is {MAX_WINDOW}", self.outstanding);
        ensure!((1..=127).contains(&self.flow_window), "-W {}: expected 1 to 127", self.flow_window);
        ensure!((1..=MAX_THREADS).contains(&self.threads), "-T {}: expected 1 to {MAX_THREADS}", self.threads);
        ensure!((0.0..=100.0).contains(&self.rank), "-R {}: expected 0 to 100", self.rank);
        ensure!(self.header.is_none_or(|header| header <= MAX_HEADER), "-H: the limit is {MAX_HEADER}");
        ensure!(self.layouts.len() <= 2, "-D takes one layout, or two as SEND,RECV");
        for (flag, value) in [("--seconds", self.seconds), ("--receive-rate", self.receive_rate)] {
            ensure!(value.is_none_or(|value| (0.001..=1e6).contains(&value)), "{flag}: expected 0.001 to 1000000");
        }
        ensure!(self.corrupt.is_none() || self.validate, "--corrupt needs -V");
        ensure!(self.corrupt != Some(0), "--corrupt counts iterations from 1");
        Ok(())
    }
}

impl Job {
    fn check_combination(&self) -> Result<()> {
        let Definition { name, api, operation, pattern, .. } = self.definition;
        let (size, layout) = (self.size, self.send_layout);
        if operation.is_atomic() {
            ensure!(matches!(size, 4 | 8), "{name} needs -s 4 or -s 8, not {size}");
            ensure!(matches!(layout, Layout::Short | Layout::Contig), "{name} has no layout to choose with -D");
        }
        let may_be_empty = api == Api::Ucp && !operation.is_one_sided() && operation != Operation::Stream;
        ensure!(size > 0 || may_be_empty, "{name} needs -s 1 or more");
        ensure!(size > 0 || self.corrupt.is_none(), "--corrupt needs -s 1 or more");
        let receives = pattern != Pattern::PingPong && !operation.is_one_sided();
        ensure!(receives || self.receive_rate.is_none(), "--receive-rate is for one-way message tests, not {name}");
        ensure!(operation.is_one_sided() || !self.passive, "-o is for one-sided tests, not {name}");
        if self.on_gpu.contains(&true) {
            let memory = &self.memory;
            ensure!(
                api == Api::Ucp && !operation.is_atomic(),
                "-m {memory} is for UCP's messages, puts and gets, not {name}"
            );
            let takes_in_place = operation == Operation::Stream && self.stream_mode == StreamMode::RecvData;
            ensure!(!(takes_in_place && self.on_gpu[1]), "-m {memory}: -r recv_data fills host memory");
        }
        if api == Api::Ucp {
            return Ok(());
        }
        let named = self.transport.as_ref().filter(|_| self.device.is_some());
        let transport = named.with_context(|| format!("{name} needs -x and -d, such as -x shm -d memory"))?;
        transport.parse::<uct::Transport>()?;
        ensure!(self.threads == 1, "-T is for UCP tests, not {name}");
        ensure!(layout != Layout::Shortiov || operation == Operation::Am, "-D shortiov is for active messages");
        let gaps = self.stride > 0 && self.sizes.0.len() > 1;
        ensure!(layout != Layout::Zcopy || !gaps, "-i with -D zcopy: UCT takes one range; use shortiov, or a UCP test");
        if operation == Operation::Am {
            let header = self.header_size;
            ensure!(layout != Layout::Short || header == 8, "-H {header}: a short message's header is 8 bytes");
            let has_header = matches!(layout, Layout::Short | Layout::Zcopy);
            ensure!(!has_header || header <= size, "-s {size} is less than the header of {header} bytes");
        }
        Ok(())
    }

    /// Whether waits sleep.
    pub fn sleeps(&self) -> bool {
        self.definition.api == Api::Ucp && self.wait_mode == WaitMode::Sleep
    }

    /// Flags that were given and have no effect on this test's layer.
    pub fn ignored(&self) -> Vec<&'static str> {
        let api = self.definition.api;
        let flags = [
            ("-x", api == Api::Ucp && self.transport.is_some()),
            ("-d", api == Api::Ucp && self.device.is_some()),
            ("-D", self.layouts.iter().any(|layout| layout.api() != api)),
        ];
        flags.into_iter().filter_map(|(flag, ignored)| ignored.then_some(flag)).collect()
    }

    /// Where the bytes of one message lie in a buffer of this layout.
    pub fn pieces(&self, layout: Layout) -> Vec<Range<usize>> {
        if !matches!(layout, Layout::Shortiov | Layout::Iov) {
            return std::iter::once(0..self.size).collect();
        }
        let mut next = 0;
        let place = |&len: &usize| {
            let start = next;
            next += len.max(self.stride);
            start..start + len
        };
        self.sizes.0.iter().map(place).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_lists_and_counts() {
        assert_eq!(sizes("64k, 1MiB,3:2").unwrap().0, [65_536, 1 << 20, 3, 3]);
        for bad in ["", "8,", "-1", "1.5k", "8q", "5G", "8:0", "8:65537", "1:65536,1", "99999999999999999999"] {
            assert!(sizes(bad).is_err(), "{bad}");
        }
    }
}
