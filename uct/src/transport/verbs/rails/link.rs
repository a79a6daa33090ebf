//! The rails that one link has dialled, and the transfers that are under way on them.
//!
//! Each rail gets one *run* of a transfer's slices, all posted at once, and only the run's last request is signalled. A run of
//! writes ends with a read, so a transfer that has ended is in the target's memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use slab::Slab;
use ucs::{Error, Result, error};

use super::super::abi::{IBV_WC_SUCCESS, ibv_sge, ibv_wc};
use super::super::address::PortAddress;
use super::super::ibv::BURST;
use super::super::queue_pair::{Local, QueuePair, Remote, Request, Work, completion_error};
use super::ports::RailQueues;
use super::set_up::{Answer, RailSetUp};
use super::slices::{self, Load};
use crate::memory::Block;
use crate::{DeviceCounters, RailState};

/// One rail's way to a transfer's two buffers.
#[derive(Clone, Copy)]
pub(in crate::transport::verbs) struct Keys {
    /// The place of our port.
    pub port: usize,
    pub local: u64,
    pub lkey: u32,
    pub remote: Remote,
}

/// A read or a write that is cut into slices. `T` is what it keeps until its end.
pub(in crate::transport::verbs) struct Transfer<T> {
    pub is_read: bool,
    /// Whether the link's later requests have to wait for it. Relaxed: it is set and read on the owner's thread.
    pub is_awaited: Arc<AtomicBool>,
    pub kept: T,
}

struct Run {
    transfer: usize,
    requests: usize,
    bytes: usize,
}

enum Stage {
    /// With the first of the peer's ports that it may try.
    Idle(usize),
    /// Each with the peer's port.
    Dialling(usize, Arc<QueuePair>),
    Probing(usize, Arc<QueuePair>, PortAddress),
    Up(usize, Arc<QueuePair>, PortAddress),
    /// It reaches none of the peer's ports that no other rail has.
    Unpaired,
    /// Its device has failed.
    Down,
}

struct Rail {
    stage: Stage,
    runs: VecDeque<Run>,
    /// The bytes written, and those read.
    moved: [u64; 2],
}

impl Rail {
    fn pair(&self) -> Option<&QueuePair> {
        let (Stage::Dialling(_, pair) | Stage::Probing(_, pair, _) | Stage::Up(_, pair, _)) = &self.stage else {
            return None;
        };
        Some(pair)
    }

    fn requests(&self) -> usize {
        self.runs.iter().map(|run| run.requests).sum::<usize>() + usize::from(matches!(self.stage, Stage::Probing(..)))
    }
}

pub(in crate::transport::verbs) struct Rails<T> {
    /// One for each of our ports. First, so that the queue pairs are gone before the memory that their requests name.
    rails: Vec<Rail>,
    /// Each with the count of its runs that have not ended.
    transfers: Slab<(Transfer<T>, usize)>,
    /// The link's number, which is the id of every request.
    link: u32,
    /// The most ports that the peer can have.
    peers_ports: usize,
}

impl<T> Rails<T> {
    pub fn new(link: u32, queues: &RailQueues) -> Self {
        // The first ports are known to reach each other, and pair with no others.
        let rail = |port: usize| Rail { stage: Stage::Idle(port.min(1)), runs: VecDeque::new(), moved: [0; 2] };
        let rails = (0..queues.ports().len()).map(rail).collect();
        Self { rails, transfers: Slab::new(), link, peers_ports: super::MOST_PORTS }
    }

    /// Begins to connect the next rail, unless one is being connected, and gives the body of its note.
    pub fn dial(&mut self, queues: &RailQueues, set_up: &RailSetUp) -> Option<Vec<u8>> {
        while !self.rails.iter().any(|rail| matches!(rail.stage, Stage::Dialling(..) | Stage::Probing(..))) {
            let idle = |(port, rail): (usize, &Rail)| {
                if let Stage::Idle(first) = rail.stage { Some((port, first)) } else { None }
            };
            let (port, first) = self.rails.iter().enumerate().find_map(idle)?;
            let is_free =
                |to: &usize| !self.rails.iter().any(|rail| matches!(rail.stage, Stage::Up(taken, ..) if taken == *to));
            let to = (first..self.peers_ports).filter(|&to| (to == 0) == (port == 0)).find(is_free);
            let from = &queues.ports()[port];
            let dialled = to.ok_or_else(|| error!(Unreachable, "the peer has no port left for it")).and_then(|to| {
                let pair = from.new_pair(from.depth())?;
                Ok((set_up.dial(from, &pair, to)?, Stage::Dialling(to, pair)))
            });
            match dialled {
                Ok((note, stage)) => {
                    self.rails[port].stage = stage;
                    return Some(note);
                }
                Err(error) => {
                    tracing::debug!("verbs link {} has no rail on {}: {error}", self.link, from.adapter.port.name);
                    self.rails[port].stage = Stage::Unpaired;
                }
            }
        }
        None
    }

    /// Takes the answer to the last dial. A rail that is connected reads a word, to learn whether packets get through.
    pub fn on_answer(&mut self, queues: &mut RailQueues, answer: Answer) {
        let Some(port) = self.rails.iter().position(|rail| matches!(rail.stage, Stage::Dialling(..))) else { return };
        let Stage::Dialling(to, pair) = std::mem::replace(&mut self.rails[port].stage, Stage::Unpaired) else { return };
        let probed = match answer {
            Answer::Connected(_) if queues.room(port) == 0 => return self.rails[port].stage = Stage::Idle(to),
            Answer::Connected(peer) => {
                // SAFETY: the sink is the port's, which outlasts its queue pairs.
                unsafe { pair.post(&[self.confirmation(queues, port, &peer)]) }.map(|()| peer)
            }
            Answer::Refused(count) => {
                self.peers_ports = self.peers_ports.min(count);
                Err(error!(Unreachable, "the peer has refused"))
            }
            Answer::Failed(error) => Err(error),
        };
        match probed {
            Ok(peer) => {
                queues.on_posted(port, 1);
                self.rails[port].stage = Stage::Probing(to, pair, peer);
            }
            Err(error) => self.try_next(port, to, &error),
        }
    }

    fn try_next(&mut self, port: usize, tried: usize, error: &Error) {
        tracing::debug!(
            "verbs link {} has no rail from its port {port} to the peer's port {tried}: {error}",
            self.link
        );
        self.rails[port].stage = Stage::Idle(tried + 1);
    }

    /// A read that changes nothing, and that ends when all before it has reached the peer's memory.
    fn confirmation(&self, queues: &RailQueues, port: usize, peer: &PortAddress) -> Request {
        let (work, local) = (Work::Read(peer.flush_target()), Local::Registered(queues.ports()[port].sink));
        Request { id: self.link.into(), work, local, signalled: true, fenced: false }
    }

    /// The first `width` rails that are up: the place of our port, and the peer's port.
    pub fn up(&self, width: usize) -> impl Iterator<Item = (usize, &PortAddress)> {
        let peers =
            self.rails.iter().map(|rail| if let Stage::Up(_, _, peer) = &rail.stage { Some(peer) } else { None });
        peers.enumerate().filter_map(|(port, peer)| Some((port, peer?))).take(width)
    }

    /// Whether a rail can take a run of so many blocks.
    pub fn has_room(&self, queues: &RailQueues, port: usize, blocks: usize) -> bool {
        blocks < (queues.ports()[port].depth() - self.rails[port].requests()).min(queues.room(port))
    }

    /// Posts a transfer of blocks that are not empty on rails that are up and have room. If that fails, the link must end.
    ///
    /// # Safety
    /// The devices may use the blocks for as long as the transfer keeps what it was given.
    pub unsafe fn post(
        &mut self,
        queues: &mut RailQueues,
        counters: &mut DeviceCounters,
        ways: &[Keys],
        blocks: &[Block],
        transfer: Transfer<T>,
    ) -> Result<()> {
        let load = |&Keys { port, .. }: &Keys| {
            let backlog = self.rails[port].runs.iter().map(|run| run.bytes).sum();
            Load { backlog, gigabits: queues.ports()[port].adapter.port.gigabits }
        };
        let (runs, is_read) = (slices::cut(blocks, &Vec::from_iter(ways.iter().map(load))), transfer.is_read);
        let transfer = self.transfers.insert((transfer, runs.iter().filter(|run| !run.is_empty()).count()));
        for (keys, run) in ways.iter().zip(runs).filter(|(_, run)| !run.is_empty()) {
            let Stage::Up(_, pair, peer) = &self.rails[keys.port].stage else { unreachable!("the rail is up") };
            let request = |slice: &Block| {
                let remote = Remote { address: keys.remote.address.wrapping_add(slice.remote), ..keys.remote };
                let bytes =
                    ibv_sge { addr: keys.local + slice.local as u64, length: slice.len as u32, lkey: keys.lkey };
                let work = if is_read { Work::Read(remote) } else { Work::Write(remote) };
                Request { id: self.link.into(), work, local: Local::Registered(bytes), signalled: false, fenced: false }
            };
            let mut requests = Vec::from_iter(run.iter().map(request));
            requests.extend((!is_read).then(|| self.confirmation(queues, keys.port, peer)));
            requests.last_mut().into_iter().for_each(|last| last.signalled = true);
            // SAFETY: the caller's promise. A transfer is given back only when its runs have ended or the queue pairs have.
            let posted = unsafe { pair.post(&requests) };

            let (rail, bytes) = (&mut self.rails[keys.port], run.iter().map(|slice| slice.len).sum());
            rail.runs.push_back(Run { transfer, requests: requests.len(), bytes });
            rail.moved[usize::from(is_read)] += bytes as u64;
            queues.on_posted(keys.port, requests.len());
            counters.writes += if is_read { 0 } else { run.len() as u64 };
            counters.reads += if is_read { run.len() as u64 } else { 1 };
            counters.doorbells += requests.len().div_ceil(BURST) as u64;
            counters.signalled += 1;
            posted?;
        }
        Ok(())
    }

    /// Gives back what a transfer has kept, if the completion ends one. After an error the link must end.
    pub fn on_completion(&mut self, queues: &mut RailQueues, port: usize, done: &ibv_wc) -> Result<Option<T>> {
        let rail = &mut self.rails[port];
        if rail.pair().is_none_or(|pair| pair.number != done.qp_num) {
            return Ok(None);
        }
        let result = if done.status == IBV_WC_SUCCESS { Ok(()) } else { Err(completion_error(done)) };
        if let Stage::Probing(to, pair, peer) = &rail.stage {
            queues.on_ended(port, 1);
            match (*to, result) {
                (to, Ok(())) => rail.stage = Stage::Up(to, pair.clone(), *peer),
                (to, Err(error)) => self.try_next(port, to, &error),
            }
            return Ok(None);
        }
        let Some(run) = result.map(|()| rail.runs.pop_front())? else { return Ok(None) };
        queues.on_ended(port, run.requests);
        let (_, runs) = &mut self.transfers[run.transfer];
        *runs -= 1;
        Ok((*runs == 0).then(|| self.transfers.remove(run.transfer).0.kept))
    }

    /// A port's device has failed. Tells whether the link can go on, because nothing was under way there.
    pub fn on_broken(&mut self, queues: &mut RailQueues, port: usize) -> bool {
        let rail = &mut self.rails[port];
        // The answer to a dial is yet to come, and there must be no other before it.
        if rail.runs.is_empty() && !matches!(rail.stage, Stage::Dialling(..)) {
            let requests = rail.requests();
            rail.stage = Stage::Down;
            queues.on_ended(port, requests);
        }
        rail.runs.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Whether the link's next request or frame has to wait.
    pub fn is_awaited(&self) -> bool {
        self.transfers.iter().any(|(_, (transfer, _))| transfer.is_awaited.load(Ordering::Relaxed))
    }

    /// What the transfers under way keep.
    pub fn kept(&self) -> impl Iterator<Item = &T> {
        self.transfers.iter().map(|(_, (transfer, _))| &transfer.kept)
    }

    /// A port's state and the bytes that it has written and read, unless it has turned out to be no rail.
    pub fn describe(&self, port: usize) -> Option<(RailState, [u64; 2])> {
        let state = match self.rails[port].stage {
            Stage::Idle(_) | Stage::Dialling(..) | Stage::Probing(..) => RailState::Idle,
            Stage::Up(..) => RailState::Up,
            Stage::Unpaired => return None,
            Stage::Down => RailState::Down,
        };
        Some((state, self.rails[port].moved))
    }

    /// Stops the queue pairs. Then gives back what each transfer has kept, and whether it had ended well.
    pub fn destroy(mut self, queues: &mut RailQueues) -> Vec<(T, bool)> {
        self.rails.iter().filter_map(Rail::pair).for_each(QueuePair::halt);
        let mut ended = Vec::new();
        for (port, done) in queues.take(Some(self.link)) {
            ended.extend(self.on_completion(queues, port, &done).ok().flatten().map(|kept| (kept, true)));
        }
        let requests = Vec::from_iter(self.rails.drain(..).map(|rail| rail.requests()));
        // Some drivers keep a destroyed queue pair's completions, and the link's number will be used again.
        queues.take(Some(self.link));
        requests.into_iter().enumerate().for_each(|(port, requests)| queues.on_ended(port, requests));
        ended.extend(self.transfers.drain().map(|(transfer, _)| (transfer.kept, false)));
        ended
    }
}
