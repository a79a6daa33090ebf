//! Runs each case in a process, and prints gtest's lines.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::options::Options;
use super::{Test, process, report};

/// How long after its deadline a case is killed. One that polls fails by itself before then, and says where.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Passed,
    Skipped,
    Failed,
}

impl Verdict {
    fn label(self) -> &'static str {
        match self {
            Self::Passed => "[       OK ]",
            Self::Skipped => "[  SKIPPED ]",
            Self::Failed => "[  FAILED  ]",
        }
    }
}

pub(super) struct Outcome<'a> {
    pub test: &'a Test,
    pub verdict: Verdict,
    pub time: Duration,
    /// What the case's processes printed.
    pub output: String,
}

pub(super) fn run(tests: &[Test], options: &Options) -> Result<ExitCode, Box<dyn Error>> {
    let out = &mut io::stdout().lock();
    if tests.is_empty() {
        return Err(
            format!("no case matches the filter {:?}; --gtest_list_tests names them all", options.filter).into()
        );
    }
    if options.list {
        for suite in by_suite(tests) {
            writeln!(out, "{}.", suite[0].suite)?;
            suite.iter().try_for_each(|test| writeln!(out, "  {}", test.case.name))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    // A report that cannot be written should not cost a whole run first.
    create_report(options)?;
    let mut options = options.clone();
    if options.seed == 0 {
        options.seed = fastrand::u64(1..100_000);
    }
    let mut failed = false;
    for iteration in 1..=u64::try_from(options.repeat).unwrap_or(u64::MAX) {
        if options.repeat != 1 {
            writeln!(out, "\nRepeating all tests (iteration {iteration}) . . .\n")?;
        }
        let outcomes = run_once(tests, &options, out)?;
        // The report is of the first iteration that failed, or else of the last.
        if !failed && let Some(file) = create_report(&options)? {
            report::write(file, &outcomes, options.seed)?;
        }
        failed |= outcomes.iter().any(|outcome| outcome.verdict == Verdict::Failed);
        if failed && options.fail_fast {
            break;
        }
        options.seed = options.seed.checked_add(1).unwrap_or(1);
    }
    Ok(ExitCode::from(u8::from(failed)))
}

fn create_report(options: &Options) -> Result<Option<File>, String> {
    let Some(path) = &options.output else { return Ok(None) };
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| File::create(path));
    created.map(Some).map_err(|error| format!("cannot write {}: {error}", path.display()))
}

fn by_suite(tests: &[Test]) -> impl Iterator<Item = &[Test]> {
    tests.chunk_by(|one, other| one.suite == other.suite)
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn run_once<'a>(tests: &'a [Test], options: &Options, out: &mut impl Write) -> io::Result<Vec<Outcome<'a>>> {
    let totals = |tests: &[Test]| {
        format!("{} from {}", plural(tests.len(), "test"), plural(by_suite(tests).count(), "test suite"))
    };
    let mut chatter: Box<dyn Write> = if options.brief { Box::new(io::sink()) } else { Box::new(io::stdout()) };
    if options.filter != "*" {
        writeln!(chatter, "Note: Google Test filter = {}", options.filter)?;
    }
    writeln!(out, "Note: Randomizing with a seed of {} .", options.seed)?;
    writeln!(chatter, "[==========] Running {}.", totals(tests))?;
    let (start, mut outcomes) = (Instant::now(), Vec::new());
    'all: for suite in by_suite(tests) {
        let (start, title) = (Instant::now(), format!("{} from {}", plural(suite.len(), "test"), suite[0].suite));
        writeln!(chatter, "[----------] {title}")?;
        for test in suite {
            writeln!(chatter, "[ RUN      ] {}", test.name())?;
            let outcome = run_case(test, options)?;
            let Outcome { verdict, time, ref output, .. } = outcome;
            let to: &mut dyn Write = if verdict == Verdict::Passed { &mut chatter } else { out };
            writeln!(to, "{output}{} {} ({} ms)", verdict.label(), test.name(), time.as_millis())?;
            outcomes.push(outcome);
            if verdict == Verdict::Failed && options.fail_fast {
                break 'all;
            }
        }
        writeln!(chatter, "[----------] {title} ({} ms total)\n", start.elapsed().as_millis())?;
    }
    writeln!(out, "[==========] {} ran. ({} ms total)", totals(&tests[..outcomes.len()]), start.elapsed().as_millis())?;
    summarise(&outcomes, out)?;
    Ok(outcomes)
}

fn summarise(outcomes: &[Outcome<'_>], out: &mut impl Write) -> io::Result<()> {
    let having = |verdict| outcomes.iter().filter(move |outcome| outcome.verdict == verdict);
    writeln!(out, "[  PASSED  ] {}.", plural(having(Verdict::Passed).count(), "test"))?;
    for verdict in [Verdict::Skipped, Verdict::Failed] {
        if let count @ 1.. = having(verdict).count() {
            writeln!(out, "{} {}, listed below:", verdict.label(), plural(count, "test"))?;
            having(verdict).try_for_each(|outcome| writeln!(out, "{} {}", verdict.label(), outcome.test.name()))?;
        }
    }
    match having(Verdict::Failed).count() {
        0 => Ok(()),
        count => writeln!(out, "\n{count:2} FAILED TEST{}", if count == 1 { "" } else { "S" }),
    }
}

fn run_case<'a>(test: &'a Test, options: &Options) -> io::Result<Outcome<'a>> {
    let start = Instant::now();
    let (mut reader, writer) = io::pipe()?;
    let mut child = process::command(&test.name(), options)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    // The pipe ends when the case and its peers have.
    let (sender, ended) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = reader.read_to_end(&mut bytes);
        _ = sender.send(String::from_utf8_lossy(&bytes).into_owned());
    });
    let (mut output, hung) = match ended.recv_timeout(Duration::from_secs_f64(options.timeout) + GRACE) {
        Ok(output) => (output, false),
        Err(_) => {
            child.kill()?;
            (ended.recv_timeout(GRACE).unwrap_or_default(), true)
        }
    };
    let status = child.wait()?;
    let verdict = match status.code() {
        Some(0) if !hung => Verdict::Passed,
        Some(process::SKIPPED) => Verdict::Skipped,
        _ => Verdict::Failed,
    };
    if !output.is_empty() && !output.ends_with('\n') {
        output.push('\n');
    }
    if hung {
        output += &format!("The case hung, and was killed past its deadline of {} s.\n", options.timeout);
    } else if status.code().is_none() {
        output += &format!("The case's process ended with {status}.\n");
    }
    if verdict == Verdict::Failed {
        output += &format!("To repeat: --gtest_filter={} --gtest_random_seed={}\n", test.name(), options.seed);
    }
    Ok(Outcome { test, verdict, time: start.elapsed(), output })
}
