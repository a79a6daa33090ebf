//! The XML report, in gtest's dialect of JUnit.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use quick_xml::events::{BytesDecl, BytesText, Event};
use quick_xml::{ElementWriter, Writer};

use super::runner::{Outcome, Verdict};

pub(super) fn write(file: File, outcomes: &[Outcome<'_>], seed: u64) -> io::Result<()> {
    let mut xml = Writer::new_with_indent(BufWriter::new(file), b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let root = group(&mut xml, "testsuites", "AllTests", outcomes).with_attribute(("random_seed", &*seed.to_string()));
    root.write_inner_content(|xml| {
        for suite in outcomes.chunk_by(|one, other| one.test.suite == other.test.suite) {
            let cases = |xml: &mut Writer<_>| suite.iter().try_for_each(|outcome| case(xml, outcome));
            group(xml, "testsuite", &suite[0].test.suite, suite).write_inner_content(cases)?;
        }
        Ok(())
    })?;
    writeln!(xml.get_mut())?;
    xml.get_mut().flush()
}

fn group<'a, W>(xml: &'a mut Writer<W>, tag: &'a str, name: &str, outcomes: &[Outcome<'_>]) -> ElementWriter<'a, W> {
    let count = |verdict| outcomes.iter().filter(|outcome| outcome.verdict == verdict).count().to_string();
    let seconds: f64 = outcomes.iter().map(|outcome| outcome.time.as_secs_f64()).sum();
    xml.create_element(tag).with_attributes([
        ("name", name),
        ("tests", &outcomes.len().to_string()),
        ("failures", &count(Verdict::Failed)),
        ("disabled", "0"),
        ("skipped", &count(Verdict::Skipped)),
        ("errors", "0"),
        ("time", &format!("{seconds:.3}")),
    ])
}

fn case(xml: &mut Writer<impl Write>, outcome: &Outcome<'_>) -> io::Result<()> {
    let element = xml.create_element("testcase").with_attributes([
        ("name", outcome.test.case.name),
        ("status", "run"),
        ("result", if outcome.verdict == Verdict::Skipped { "skipped" } else { "completed" }),
        ("time", &format!("{:.3}", outcome.time.as_secs_f64())),
        ("classname", &outcome.test.suite),
    ]);
    let tag = match outcome.verdict {
        Verdict::Passed => return element.write_empty().map(drop),
        Verdict::Skipped => "skipped",
        Verdict::Failed => "failure",
    };
    // XML has no way to write these, not even escaped.
    let forbidden = |letter| matches!(letter, '\0'..='\x08' | '\x0b'..='\x1f' | '\u{fffe}' | '\u{ffff}');
    let text = outcome.output.trim().replace(forbidden, "\u{fffd}");
    let detail = |xml: &mut Writer<_>| {
        xml.create_element(tag).with_attribute(("message", &*text)).write_text_content(BytesText::new(&text)).map(drop)
    };
    element.write_inner_content(detail).map(drop)
}
