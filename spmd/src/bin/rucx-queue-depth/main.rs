//! Times the *start* of bursts of operations, over a grid of depth and size. A jump along a row
//! shows where back-pressure sets in.

mod arguments;
#[path = "../common/mod.rs"]
mod common;

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arguments::{Arguments, USAGE};
use common::{Result, announce};
use spmd::{Category, Event, Handler, Implicit, Job, Message, Options, Release, Segment, Span};

const SHORT: u8 = 201;
const MEDIUM: u8 = 202;
const LONG: u8 = 203;

/// Each table's selecting letters and title.
const TABLES: [(&str, &str); 19] = [
    ("pbe", "put, bulk, explicit event"),
    ("pbi", "put, bulk, implicit"),
    ("pne", "put, non-bulk, explicit event"),
    ("ge", "get, explicit event"),
    ("pni", "put, non-bulk, implicit"),
    ("gi", "get, implicit"),
    ("pve", "value put, explicit event"),
    ("pvi", "value put, implicit"),
    ("pk", "put, blocking (round trip)"),
    ("gk", "get, blocking (round trip)"),
    ("pvk", "value put, blocking (round trip)"),
    ("gvk", "value get, blocking (round trip)"),
    ("s", "short request"),
    ("mk", "medium request, source free on return"),
    ("me", "medium request, explicit event"),
    ("mi", "medium request, implicit"),
    ("lk", "long request, source free on return"),
    ("le", "long request, explicit event"),
    ("li", "long request, implicit"),
];

static HANDLED: AtomicUsize = AtomicUsize::new(0);

fn main() -> ExitCode {
    common::main(Options::new(), run)
}

/// 1, 2, 4 and so on, up to `limit`.
fn doubling(limit: usize) -> impl Iterator<Item = usize> {
    (0..=limit.ilog2()).map(|exponent| 1 << exponent)
}

fn cell(microseconds: f64) -> String {
    let decimals = [1e3, 1e4, 1e5].iter().filter(|&&limit| microseconds < limit).count();
    format!(" {microseconds:7.decimals$}")
}

fn run(job: &Job) -> Result<u64> {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let arguments =
        Arguments::parse(&words).unwrap_or_else(|reason| common::usage(job, format!("{reason}\n{USAGE}").trim_start()));
    let (rank, size) = (job.rank(), job.size());
    let (pattern, peer, sends, receives) = if arguments.has('f') {
        ("first rank to last", size - 1, rank == 0, rank == size - 1)
    } else if size == 1 {
        ("to itself", 0, true, true)
    } else if size % 2 == 1 {
        if rank == 0 {
            eprintln!("WARNING: an odd number of ranks needs -f, so the run is skipped");
        }
        return Ok(0);
    } else if arguments.has('a') {
        ("pairs, both ways", rank ^ 1, true, true)
    } else {
        ("pairs, one way", rank ^ 1, rank % 2 == 0, rank % 2 == 1)
    };

    let area = arguments.max_size.next_multiple_of(spmd::page_size());
    let segment = job.attach(2 * area)?;
    let local = if arguments.inside { segment.local().span(..area)? } else { job.allocate(area)? };
    let count = |category, index| Handler::request(category, 0, |_| _ = HANDLED.fetch_add(1, SeqCst)).at(index);
    job.register([count(Category::Short, SHORT), count(Category::Medium, MEDIUM), count(Category::Long, LONG)])?;
    if arguments.csv {
        announce(job, "table,options,rank,bytes,depth,microseconds");
    } else {
        common::banner(job)?;
        describe(job, &arguments, pattern);
    }

    let events = (0..arguments.max_depth).map(|_| Event::default()).collect();
    let mut bench = Bench { job, arguments, segment, local, area, peer, sends, receives, events, value: 5_551_212 };
    job.world().barrier()?;
    for (index, (letters, title)) in TABLES.into_iter().enumerate() {
        if bench.arguments.selects(letters) {
            bench.table(index + 1, letters, title)?;
        }
    }
    job.world().barrier()?;
    Ok(0)
}

fn describe(job: &Job, arguments: &Arguments, pattern: &str) {
    let reads: Vec<_> = (0..=1000).map(|_| Instant::now()).collect();
    let steps = reads.windows(2).map(|pair| pair[1] - pair[0]);
    let resolution = steps.filter(|step| !step.is_zero()).min().unwrap_or_default();
    announce(job, format_args!("Timer: resolution {resolution:?}, overhead {:?}", (reads[1000] - reads[0]) / 1000));
    let Arguments { iterations, max_depth, max_size, inside, .. } = arguments;
    let place = if *inside { "inside" } else { "outside" };
    announce(
        job,
        format_args!(
            "Pattern: {pattern}; local buffer {place} the segment; {iterations} iterations; \
         depth up to {max_depth}; sizes 1 to {max_size}\n\
         Columns are depths, rows are sizes in bytes, and cells are microseconds to start one operation."
        ),
    );
}

struct Bench<'a> {
    job: &'a Job,
    arguments: Arguments,
    segment: Segment,
    local: Span,
    /// The offset of the remote area in the peer's segment.
    area: usize,
    peer: usize,
    sends: bool,
    receives: bool,
    events: Vec<Event>,
    value: u64,
}

impl Bench<'_> {
    fn table(&mut self, number: usize, letters: &str, title: &str) -> Result {
        let (job, world) = (self.job, self.job.world());
        let Arguments { iterations, max_depth, max_size, csv, .. } = self.arguments;
        world.barrier()?;
        if !csv {
            let header: String = doubling(max_depth).map(|depth| format!(" {depth:7}")).collect();
            announce(job, format_args!("\n{title}\n{:-<20}\n\n{:8}{header}", "", ""));
        }
        let limit = match letters.as_bytes() {
            [_, b'v', _] => 8,
            [b's'] => 1,
            [b'm', _] => job.max_medium(),
            [b'l', _] => job.max_long(),
            _ => max_size,
        };
        for size in doubling(limit.min(max_size)) {
            self.round(letters, size, 1)?;
            let mut row = Vec::new();
            for depth in doubling(max_depth) {
                world.barrier()?;
                let mut total = Duration::ZERO;
                for _ in 0..iterations {
                    world.barrier()?;
                    total += self.round(letters, size, depth)?;
                    world.barrier()?;
                }
                let each = total.as_secs_f64() * 1e6 / (iterations * depth) as f64;
                row.push(if self.sends { each } else { f64::NAN });
            }
            // Rank 0 prints for all, so that no row can overtake its title.
            let rows = world.start_gather(0, row.clone())?.wait()?;
            for (rank, row) in rows.chunks(row.len()).enumerate().filter(|(_, row)| !row[0].is_nan()) {
                if csv {
                    for (depth, time) in doubling(max_depth).zip(row) {
                        println!("{number},{letters},{rank},{size},{depth},{time:.4}");
                    }
                } else {
                    println!("{size:<8}{}", row.iter().copied().map(cell).collect::<String>());
                }
            }
        }
        Ok(())
    }

    /// One burst, started, finished and drained. Returns the time taken to start it.
    fn round(&mut self, letters: &str, size: usize, depth: usize) -> Result<Duration> {
        let mut time = Duration::ZERO;
        if self.sends {
            time = self.burst(letters, size, depth)?;
            if letters.ends_with('e') {
                spmd::wait_all(&mut self.events[..depth])?;
            } else if letters.ends_with('i') {
                self.job.wait_implicit(Implicit::all())?;
            }
        }
        if self.receives && letters.starts_with(['s', 'm', 'l']) {
            self.job.block_until(|| HANDLED.load(SeqCst) == depth)?;
            HANDLED.store(0, SeqCst);
        }
        Ok(time)
    }

    fn burst(&mut self, letters: &str, size: usize, depth: usize) -> Result<Duration> {
        let (job, segment, peer, at, value) = (self.job, &self.segment, self.peer, self.area, &mut self.value);
        let data = &self.local.region().span(self.local.offset()..self.local.offset() + size)?;
        let events = &mut self.events[..depth];
        // Each table gets a loop of its own, with nothing in it but the call.
        macro_rules! time {
            ($event:pat => $start:expr) => {{
                let began = Instant::now();
                for $event in events {
                    $start;
                }
                began.elapsed()
            }};
        }
        Ok(match letters {
            "pbe" => time!(event => *event = segment.start_put(peer, at, data, Release::Defer)?),
            "pbi" => time!(_ => segment.put_implicit(peer, at, data, Release::Defer)?),
            "pne" => time!(event => *event = segment.start_put(peer, at, data, Release::Now)?),
            "ge" => time!(event => *event = segment.start_get(peer, at, data)?),
            "pni" => time!(_ => segment.put_implicit(peer, at, data, Release::Now)?),
            "gi" => time!(_ => segment.get_implicit(peer, at, data)?),
            "pve" => time!(event => *event = segment.start_put_value(peer, at, *value, size)?),
            "pvi" => time!(_ => segment.put_value_implicit(peer, at, *value, size)?),
            "pk" => time!(_ => segment.put(peer, at, data)?),
            "gk" => time!(_ => segment.get_into(peer, at, data)?),
            "pvk" => time!(_ => segment.put_value(peer, at, *value, size)?),
            "gvk" => time!(_ => *value ^= segment.get_value(peer, at, size)?),
            "s" => time!(_ => job.request(peer, Message::short(SHORT))?),
            "mk" => time!(_ => job.request(peer, Message::medium(MEDIUM, data))?),
            "me" => time!(event => job.request(peer, Message::medium(MEDIUM, data).release(Release::Event(event)))?),
            "mi" => time!(_ => job.request(peer, Message::medium(MEDIUM, data).release(Release::Group))?),
            "lk" => time!(_ => job.request(peer, Message::long(LONG, data, at))?),
            "le" => time!(event => job.request(peer, Message::long(LONG, data, at).release(Release::Event(event)))?),
            "li" => time!(_ => job.request(peer, Message::long(LONG, data, at).release(Release::Group))?),
            _ => unreachable!("no table is selected by {letters}"),
        })
    }
}

#[test]
fn cells_keep_their_width() {
    let cells = [0.5, 1234.5, 12345.5, 123_456.0].map(cell);
    assert_eq!(cells, ["   0.500", " 1234.50", " 12345.5", "  123456"]);
}
