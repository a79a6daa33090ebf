//! One process: it has rounds with each of its peers, and echoes the messages of theirs.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use ucp::{Access, AmMessage, Buffer, Context, Endpoint, Error, Message, Request, Selector, Settings, Worker};

use crate::Options;
use crate::round::{ACTIVE, ECHO, Means, Session, WINDOW, WINDOWS, content, sender_of};

/// How to reach a member: its address, and the keys of an allocated and a registered region.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub name: u64,
    pub address: Vec<u8>,
    pub keys: [Vec<u8>; 2],
}

/// A line to the supervisor.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Ready(Card),
    /// An operation with this peer has failed. Only the supervisor knows whether it should have.
    Lost(u64, String),
    /// What was done since the last such report.
    Done {
        counts: BTreeMap<String, u64>,
        in_touch: bool,
    },
    Failed(String),
}

fn report(report: &Report) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(report)?)?)
}

/// A peer's message on its way in, or its echo on the way out.
struct Service {
    tag: u64,
    /// Its sender, until the echo has been posted.
    source: Option<Endpoint>,
    request: Request,
}

struct Member {
    worker: Worker,
    means: Means,
    sessions: Vec<Session>,
    services: Vec<Service>,
    late: Vec<Request>,
    /// The last tag of each sender's tagged messages, and of its active ones.
    last: HashMap<(u64, bool), u64>,
    /// The messages that each transport and protocol had sent at the last report.
    reported: BTreeMap<String, u64>,
}

impl Member {
    /// Runs until the supervisor hangs up.
    fn live(&mut self, options: &Options, cards: &Receiver<String>, handled: &Receiver<AmMessage>) -> Result<()> {
        let mut report_at = Instant::now();
        loop {
            match cards.try_recv() {
                Ok(line) => self.sessions.push(Session::new(&mut self.worker, serde_json::from_str(&line)?)?),
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => {}
            }
            self.serve()?;
            self.advance_sessions()?;
            if report_at <= Instant::now() {
                self.report_counts(usize::from(options.members) - 1)?;
                report_at = Instant::now() + Duration::from_millis(500);
            }
            if self.worker.progress() == 0 {
                let until = self.sessions.iter().filter_map(Session::next_round).fold(report_at, Instant::min);
                self.worker.sleep(Some(until.saturating_duration_since(Instant::now())))?;
            }
            for mut message in handled.try_iter() {
                let tag = u64::from_le_bytes(message.header().try_into()?);
                self.check_order(tag)?;
                match message.take_rendezvous() {
                    Some(data) => self.fetch(tag, data),
                    None => self.echo(tag, message.source(), message.data().to_vec())?,
                }
            }
        }
    }

    fn check_order(&mut self, tag: u64) -> Result<()> {
        let last = self.last.insert((sender_of(tag), tag & ACTIVE != 0), tag);
        ensure!(last < Some(tag), "the message {tag:#x} came after {last:#x?}");
        Ok(())
    }

    fn fetch(&mut self, tag: u64, message: Message) {
        let envelope = message.envelope();
        let request = self.worker.receive(message, vec![0; envelope.len]);
        self.services.push(Service { tag, source: Some(envelope.source), request });
    }

    fn echo(&mut self, tag: u64, source: Endpoint, bytes: Vec<u8>) -> Result<()> {
        ensure!(bytes == content(tag, bytes.len()), "the message {tag:#x} of {} bytes has a wrong one", bytes.len());
        // Our own closing and connecting may have made `source` stale.
        let session = self.sessions.iter().find(|session| session.card.name == sender_of(tag));
        let request = self.worker.tag_send(session.map_or(source, |session| session.endpoint), tag | ECHO, bytes);
        self.services.push(Service { tag, source: None, request });
        Ok(())
    }

    fn serve(&mut self) -> Result<()> {
        while let Some(message) = self.worker.tag_claim(Selector::masked(0, ECHO)) {
            self.check_order(message.envelope().tag)?;
            self.fetch(message.envelope().tag, message);
        }
        // An echo is added at the end, and so is looked at too.
        let mut index = 0;
        while let Some(service) = self.services.get_mut(index) {
            let Some(outcome) = self.worker.test(&mut service.request) else {
                index += 1;
                continue;
            };
            let Service { tag, source, .. } = self.services.swap_remove(index);
            match (outcome.result, source) {
                (Err(error), _) => lost(sender_of(tag), &error)?,
                (Ok(()), Some(source)) => self.echo(tag, source, bytes_of(&outcome.buffer))?,
                (Ok(()), None) => {}
            }
        }
        Ok(())
    }

    fn advance_sessions(&mut self) -> Result<()> {
        for mut session in std::mem::take(&mut self.sessions) {
            match session.advance(&mut self.worker, &mut self.means).map_err(anyhow::Error::downcast::<Error>) {
                Ok(()) => self.sessions.push(session),
                Err(Ok(error)) => {
                    lost(session.card.name, &error)?;
                    _ = self.worker.abort(session.endpoint);
                }
                Err(Err(other)) => return Err(other.context(format!("with member {}", session.card.name))),
            }
        }
        while self.worker.next_ended().is_some() {}
        // A round posts its receives first, so these are the echoes of one that was given up.
        while let Some(late) = self.worker.tag_claim(Selector::masked(ECHO, ECHO)) {
            let request = self.worker.receive(late, Buffer::empty());
            self.late.push(request);
        }
        self.late.retain_mut(|request| self.worker.test(request).is_none());
        Ok(())
    }

    fn report_counts(&mut self, peers: usize) -> Result<()> {
        let mut counts = std::mem::take(&mut self.means.counts);
        for stats in self.worker.stats().transports {
            for &protocol in ucp::Protocol::ALL.iter() {
                let (what, sent) =
                    (format!("messages by {}, {protocol:?}", stats.transport), stats.sent(protocol).count);
                let new = sent - self.reported.insert(what.clone(), sent).unwrap_or(0);
                counts.extend((new > 0).then_some((what, new)));
            }
        }
        let in_touch = self.sessions.len() == peers && self.sessions.iter().all(|session| session.has_answered);
        self.sessions.iter_mut().for_each(|session| session.has_answered &= !in_touch);
        report(&Report::Done { counts, in_touch })
    }
}

pub fn bytes_of(buffer: &Buffer) -> Vec<u8> {
    buffer.view().map(|bytes| bytes.to_vec()).unwrap_or_default()
}

fn lost(peer: u64, error: &Error) -> Result<()> {
    report(&Report::Lost(peer, error.to_string()))
}

pub fn run(options: &Options, name: u64) -> Result<()> {
    let settings = Settings::from_env()?;
    settings.log_to_stderr();
    let context = Context::new(settings)?;
    let (mut worker, len) =
        (context.worker().wakeup(true).build()?, WINDOW * (1 + WINDOWS * usize::from(options.members)));
    let regions = [context.allocate(len, Access::all())?, context.register(vec![1; len], Access::all())?];
    let ((handler, handled), (introducer, cards), signal) = (channel(), channel(), worker.signal());
    worker.set_fallback_am_handler(move |_, message| _ = handler.send(message));
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            _ = introducer.send(line);
            signal.raise();
        }
    });
    let keys = regions.each_ref().map(ucp::Region::pack_key);
    report(&Report::Ready(Card { name, address: worker.address().to_bytes(), keys }))?;

    let means = Means::new(&context, options, name)?;
    let (sessions, services, late, last, reported) = Default::default();
    let mut member = Member { worker, means, sessions, services, late, last, reported };
    // The cause has to be told before the worker goes, and its peers complain of that.
    member.live(options, &cards, &handled).or_else(|error| report(&Report::Failed(format!("{error:#}"))))
}
