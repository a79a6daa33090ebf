//! What a transport must do: carry frames, in order, over two-way links.
//!
//! The interface builds everything else on that, alike for all of them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use ucs::{Error, Result, ViewMut};

use super::offer::Offering;
use super::payload::{Partial, Payload, Series};
use super::rdma::Rdma;
use crate::address::Address;
use crate::attributes::{Attributes, DeviceCounters, Rail};
use crate::types::{Endpoint, Status, Token};

/// The most frames that one link yields in one round, so that a flood starves nobody.
pub(super) const BATCH: u32 = 16;

/// The ids of the frames that carry one-sided operations. Lower ones are active messages'.
pub(crate) mod frame_id {
    pub const PUT: u8 = crate::limits::AM_IDS;
    pub const GET: u8 = PUT + 1;
    pub const POST: u8 = PUT + 2;
    pub const FETCH: u8 = PUT + 3;
    pub const FLUSH: u8 = PUT + 4;
    pub const ANSWER: u8 = PUT + 5;
    /// In place of an answer.
    pub const REFUSAL: u8 = PUT + 6;
}

/// A frame that has arrived. Its bytes stay valid and unchanged until the driver's next `poll` or
/// `next_frame`, whatever else is called meanwhile.
pub(crate) struct Frame {
    pub link: u32,
    pub id: u8,
    pub bytes: NonNull<[u8]>,
}

/// Everything else that a driver reports.
pub(crate) enum Notice {
    /// Only `poll` reports this, so it comes before the link's frames.
    Accepted {
        link: u32,
        peer: u64,
        domain: u64,
        introduction: Vec<u8>,
    },
    Completed(Token, Result<()>),
    /// The end of a get, or of a fetching atomic, that a device made.
    Read(Token, Vec<u8>),
    Fetched(Token, u64),
    /// A link has a [`Partial`], behind the frames that it has given.
    Partial(u32),
    /// The interface's own: it waits for a local target, and has to be called again.
    Watched(u32),
    /// The interface's own: the answer to a request that it has recalled, as a frame's id and bytes.
    Recalled(Endpoint, u8, Vec<u8>),
    /// After the link's last frame. Its number stays taken until `close`.
    Ended(u32, Error),
    /// The interface's own sequel to `Ended`, once the endpoint's operations have been reported.
    Failed(Endpoint, Error),
}

pub(crate) type Notices = VecDeque<Notice>;

/// One transport's side of an interface. Frame ids from 240 up are the driver's own.
pub(crate) trait Driver {
    fn attributes(&self) -> Attributes;

    /// This transport's part of the address.
    fn route(&self) -> Vec<u8>;

    /// Starts a link without blocking. Frames may be sent on it at once.
    fn connect(&mut self, peer: &Address, route: &[u8], introduction: &[u8]) -> Result<u32>;

    /// Takes a frame no longer than `attributes().am.bcopy`; the caller's memory is free on return.
    /// It arrives with no further call. With a token it is done, at once or by a later report, only when it is in
    /// the peer's ring, the kernel or the device. With none it is `Done`, though the async thread may still hold it.
    fn send(&mut self, link: u32, id: u8, header: &[u8], payload: Payload<'_>, token: Option<Token>) -> Result<Status>;

    /// Takes the first frames of a series as [`send`](Self::send) would, and counts them. The token is for the series'
    /// last frame. `None` means that it has taken none, and has nothing to gain over single sends.
    fn send_series(&mut self, _link: u32, _series: Series<'_>, _token: Token) -> Option<(usize, Status)> {
        None
    }

    /// Waits for the frames sent so far to be done; with `delivered`, to be beyond the reach of our exit.
    fn drain(&mut self, _link: u32, _delivered: bool, _token: Token) -> Status {
        Status::Done(())
    }

    /// Whether a link's set-up is over, so that no frame waits for it. A link that has ended counts too.
    fn is_established(&mut self, _link: u32) -> bool {
        true
    }

    /// Begins a round of receiving.
    fn poll(&mut self, notices: &mut Notices);

    /// The round's next frame.
    fn next_frame(&mut self, notices: &mut Notices) -> Option<Frame>;

    /// Writes what was held back.
    fn transmit(&mut self, _notices: &mut Notices) {}

    /// Ends a link without blocking, and frees its number. Its tokens are reported.
    fn close(&mut self, link: u32, orderly: bool, notices: &mut Notices);

    /// A quick guess that `arm` would say false. A driver that cannot make one says true.
    fn is_ready(&mut self) -> bool {
        true
    }

    /// If there is nothing to do, returns true, and makes `descriptor` readable when there is: a frame,
    /// a notice, or room on a link that refused a frame. It may be called again with no round between.
    fn arm(&mut self) -> bool;

    /// Present if the identity sleeps. It is an epoll set, to which the interface adds an entry with the data
    /// `u64::MAX`. The driver passes over that entry's events.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Whether a round would find nothing to do. A driver that cannot tell without a system call says false.
    fn is_at_rest(&self) -> bool {
        false
    }

    /// Present if a peer can copy a buffer out by itself.
    fn offering(&mut self) -> Option<&mut dyn Offering> {
        None
    }

    /// Present if a device makes puts, gets and atomics.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// The requests made of that device.
    fn device_counters(&self) -> Option<DeviceCounters> {
        None
    }

    /// Present if the rest of a long frame can be read straight to its destination.
    fn partials(&mut self) -> Option<&mut dyn Partials> {
        None
    }

    /// Present if a link can have several rails, and outlast their failures.
    fn bonding(&mut self) -> Option<&mut dyn Bonding> {
        None
    }
}

/// Frames that are read in place.
pub(crate) trait Partials {
    /// Has long frames with this id reported by [`Notice::Partial`] before they are whole.
    fn announce(&mut self, id: u8);

    /// What a link has reported in this round.
    fn partial(&mut self, link: u32) -> Option<Partial>;

    /// Takes as much of its data as has come, if `to` has room for all, and counts the bytes.
    fn read_partial(&mut self, link: u32, to: ViewMut<'_>, notices: &mut Notices) -> usize;
}

/// Links over several rails.
pub(crate) trait Bonding {
    /// Whether the links that it starts from now on fail over.
    fn set_failover(&mut self, enabled: bool);

    fn fails_over(&mut self, link: u32) -> bool;

    /// A link's rails, the best first.
    fn rails(&mut self, link: u32) -> Vec<Rail>;
}
