//! Reading the rest of a long frame straight to its destination.
//!
//! A receiver that holds the start of such a frame makes no read in that turn, and a notice says so. If the interface's owner
//! does not answer that, the frame is read in the ordinary way.

use ucs::{Processor, ViewMut};

use super::Tcp;
use super::frame::LINE;
use crate::transport::{Notices, Partial, Partials};

impl Partials for Tcp {
    fn announce(&mut self, id: u8) {
        self.partial_id = Some(id);
    }

    fn partial(&mut self, link: u32) -> Option<Partial> {
        self.links.get(link)?.receiver.partial()
    }

    fn read_partial(&mut self, number: u32, to: ViewMut<'_>, notices: &mut Notices) -> usize {
        // The kernel's copy to some places would be slow there: see `frame::padded_header`.
        let is_slow = Processor::get() == Processor::EarlierAmd && !to.as_ptr().addr().is_multiple_of(LINE);
        let Some(link) = self.links.get(number).filter(|_| !is_slow) else { return 0 };
        let Some(socket) = link.sender.socket() else { return 0 };
        let (count, has_more) = link.receiver.read_partial(socket, to);
        let is_long = link.receiver.is_long(count);
        match has_more {
            Ok(true) if count == 0 => {}
            Ok(true) => self.readiness.heard_from(number, is_long),
            Ok(false) => self.readable.remove(number),
            Err(error) => self.end(number, error, notices),
        }
        count
    }
}
