//! A bond's paths, and which of them gets which slice.

use std::io;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use super::outgoing::Outgoing;
use super::path::{Carrier, DeviceLink, Devices, Path, Socket};
use super::rails::{Rails, SPARE};
use super::splice::Splicer;
use super::streams::Streams;
use super::terms::Terms;

/// A socket that has refused a write for good, by its place among the paths.
pub(super) struct WriteFailed(pub usize, pub io::Error);

/// What a write takes its bytes from, and counts them in.
pub(super) struct Source<'a> {
    pub streams: &'a mut Streams,
    pub rails: &'a mut Rails,
    pub terms: &'a Terms,
}

#[derive(Default)]
pub(super) struct Paths {
    /// The best first.
    paths: Vec<Path>,
    /// Where the next look for a path with room begins.
    turn: usize,
    /// Someone waits for delivery, which only a socket can show.
    avoids_devices: bool,
    /// The owner's, once there is one.
    splicer: Option<Arc<Splicer>>,
}

impl Paths {
    pub fn set_splicer(&mut self, splicer: Arc<Splicer>) {
        self.splicer = Some(splicer);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.paths.len()
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter()
    }

    /// After a change to a doubt, [`sort`](Self::sort) must follow.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Path> {
        self.paths.iter_mut()
    }

    #[inline]
    pub fn sockets(&mut self) -> impl Iterator<Item = &mut Socket> {
        self.paths.iter_mut().filter_map(Path::socket)
    }

    /// The socket at a place, and its rail.
    #[inline]
    pub fn socket(&mut self, index: usize) -> Option<(&mut Socket, usize)> {
        let path = self.paths.get_mut(index)?;
        let rail = path.rail;
        Some((path.socket()?, rail))
    }

    pub fn position_of(&self, wanted: DeviceLink) -> Option<usize> {
        self.paths.iter().position(|path| matches!(path.carrier, Carrier::Device { link, .. } if link == wanted))
    }

    pub fn has_rail(&self, rail: usize) -> bool {
        self.paths.iter().any(|path| path.rail == rail)
    }

    pub fn add(&mut self, path: Path, rails: &Rails) {
        self.paths.push(path);
        self.sort(rails);
    }

    pub fn remove(&mut self, index: usize) -> Path {
        self.paths.remove(index)
    }

    pub fn take_all(&mut self) -> Vec<Path> {
        std::mem::take(&mut self.paths)
    }

    /// Those of devices come first, and of them those that are not in doubt.
    pub fn sort(&mut self, rails: &Rails) {
        self.paths.sort_by_key(|path| (path.is_socket(), path.is_in_doubt(), rails[path.rail].rank()));
    }

    /// Keeps slices off the devices, and queues again what those were given; or lets them have slices again.
    pub fn avoid_devices(&mut self, avoids: bool, outgoing: &mut Outgoing) {
        self.avoids_devices = avoids;
        for path in self.paths.iter_mut().filter(|path| avoids && !path.is_socket()) {
            outgoing.send_again(path.take_given());
        }
    }

    /// Whether a socket is in the middle of a record.
    #[inline]
    pub fn is_writing(&mut self) -> bool {
        self.sockets().any(|socket| socket.unwritten().is_some())
    }

    /// Whether there is just one path, and that is a socket with room.
    #[inline]
    pub fn is_one_free_socket(&self) -> bool {
        matches!(&self.paths[..], [Path { carrier: Carrier::Socket(socket), .. }] if !socket.is_blocked())
    }

    /// Frees what is not needed while nothing is sent.
    pub fn shrink(&mut self, streams: &mut Streams) {
        let had_pages = streams.outgoing.owns_pages();
        if streams.shrink(self.is_writing()) && had_pages {
            self.splicer.iter().for_each(|splicer| splicer.shrink());
        }
    }

    /// The offset up to which the stream is in the kernel or a device.
    pub fn written(&self, outgoing: &Outgoing) -> u64 {
        let unwritten = self.paths.iter().filter_map(|path| match &path.carrier {
            Carrier::Socket(socket) => socket.unwritten().filter(|slice| !slice.is_empty()).map(|slice| slice.start),
            Carrier::Device { .. } => None,
        });
        unwritten.fold(outgoing.waiting().map_or(outgoing.end(), |(range, _)| range.start), u64::min)
    }

    /// Sends all the slices that the paths have room for.
    pub fn pump(&mut self, source: &mut Source<'_>, mut devices: Devices<'_, '_>) -> Result<(), WriteFailed> {
        for (index, path) in self.paths.iter_mut().enumerate() {
            let written =
                path.socket().map_or(Ok(()), |socket| socket.write(&source.streams.outgoing, self.splicer.as_deref()));
            written.map_err(|error| WriteFailed(index, error))?;
        }
        'slices: while let Some((range, width)) = source.streams.outgoing.waiting() {
            let usable = self.usable(width, devices.is_some(), source.rails);
            // A short message keeps to the best path, where nothing that is slower holds it up.
            let is_short = range.end - range.start < source.terms.slice / 4;
            let (first, count) = (if is_short { 0 } else { self.turn }, usable.len());
            let end = range.end.min(range.start + if count > 1 { source.terms.slice } else { source.terms.window });
            for turn in (first..first + count).map(|turn| turn % count) {
                if self.send(usable.start + turn, 0, range.start..end, source, devices.as_deref_mut())? {
                    if !is_short {
                        self.turn = turn + 1;
                    }
                    continue 'slices;
                }
            }
            break;
        }
        Ok(())
    }

    /// Sends an empty record on the best path that has room.
    pub fn report(&mut self, source: &mut Source<'_>, mut devices: Devices<'_, '_>) -> Result<(), WriteFailed> {
        for index in 0..self.paths.len() {
            if self.send(index, 0, 0..0, source, devices.as_deref_mut())? {
                break;
            }
        }
        Ok(())
    }

    /// The paths that slices may take now.
    #[inline]
    fn usable(&self, width: usize, has_devices: bool, rails: &Rails) -> Range<usize> {
        let devices = self.paths.iter().take_while(|path| !path.is_socket());
        let sound = devices.clone().filter(|path| !path.is_in_doubt()).count();
        let all =
            if sound > 0 && has_devices && !self.avoids_devices { 0..sound } else { devices.count()..self.paths.len() };
        let further = self.paths[all.clone()].iter().skip(1).take_while(|path| rails[path.rail].rank() < SPARE);
        all.start..all.end.min(all.start + width.min(1 + further.count()))
    }

    /// Gives a path a record with `range`, or with as much as fits a device's frame. Tells whether it took it.
    pub fn send(
        &mut self,
        index: usize,
        flags: u8,
        range: Range<u64>,
        Source { streams, rails, .. }: &mut Source<'_>,
        devices: Devices<'_, '_>,
    ) -> Result<bool, WriteFailed> {
        let path = &mut self.paths[index];
        let rail = &mut rails[path.rail];
        let slice = match (&mut path.carrier, devices) {
            (Carrier::Socket(socket), _) => {
                let begun = socket.begin(
                    streams.header(flags, rail.rank(), &range),
                    &streams.outgoing,
                    self.splicer.as_deref(),
                );
                begun.map_err(|error| WriteFailed(index, error))?.then_some(range)
            }
            (&mut Carrier::Device { link, is_in_doubt: false }, Some(devices)) => {
                let end = range.end.min(range.start + devices.longest_slice(link) as u64);
                let [bytes, _] = streams.outgoing.pieces(range.start..end);
                let slice = range.start..range.start + bytes.len() as u64;
                devices.send(link, &streams.header(flags, rail.rank(), &slice), bytes).then_some(slice)
            }
            (Carrier::Device { .. }, _) => None,
        };
        let Some(slice) = slice else { return Ok(false) };
        streams.on_sent(&slice);
        if !slice.is_empty() {
            rail.count_sent(slice.end - slice.start);
            path.note_given(slice, streams.outgoing.consumed());
        }
        Ok(true)
    }
}

impl Index<usize> for Paths {
    type Output = Path;

    fn index(&self, index: usize) -> &Path {
        &self.paths[index]
    }
}

impl IndexMut<usize> for Paths {
    fn index_mut(&mut self, index: usize) -> &mut Path {
        &mut self.paths[index]
    }
}
