//! The driver, with what it has reported and the state of its arming.
//!
//! Every call that may start something which needs progress passes through here, and so [keeps the arming](Wakeup).

use std::os::fd::BorrowedFd;

use ucs::Result;

use super::wakeup::Wakeup;
use crate::address::Address;
use crate::attributes::DeviceCounters;
use crate::transport::{
    AnyDriver, Bonding, Driver, Frame, Notice, Notices, Offering, Partials, Payload, Rdma, Rings, Series, Sockets,
    dispatch,
};
use crate::types::{Status, Token};

pub(super) struct Backend {
    driver: AnyDriver,
    notices: Notices,
    /// Counts the notices that have been taken.
    taken: u64,
    /// By link number: what `taken` comes to with the last notice from before its latest close.
    closed_at: Vec<u64>,
    wakeup: Wakeup,
    /// How many one-sided requests of local peers have been served.
    served: u64,
}

impl Backend {
    pub fn new(driver: AnyDriver) -> Result<Self> {
        let wakeup = dispatch!(&driver, driver => driver.descriptor()).map(Wakeup::new).transpose()?;
        Ok(Self {
            driver,
            notices: Notices::new(),
            taken: 0,
            served: 0,
            closed_at: Vec::new(),
            wakeup: wakeup.unwrap_or_default(),
        })
    }

    /// The rings, if they are the driver, and the queue of their notices. Only the short paths tell drivers apart.
    #[inline]
    pub fn rings(&mut self) -> Option<(&mut Rings, &mut Notices)> {
        if let AnyDriver::Rings(rings) = &mut self.driver { Some((rings, &mut self.notices)) } else { None }
    }

    #[inline]
    pub fn note_served(&mut self) {
        self.served += 1;
    }

    pub fn served(&self) -> u64 {
        self.served
    }

    pub fn route(&self) -> Vec<u8> {
        dispatch!(&self.driver, driver => driver.route())
    }

    pub fn device_counters(&self) -> Option<DeviceCounters> {
        dispatch!(&self.driver, driver => driver.device_counters())
    }

    pub fn connect(&mut self, peer: &Address, route: &[u8], introduction: &[u8]) -> Result<u32> {
        dispatch!(&mut self.driver, driver => driver.connect(peer, route, introduction)).inspect(|_| self.keep_armed())
    }

    pub fn is_established(&mut self, link: u32) -> bool {
        dispatch!(&mut self.driver, driver => driver.is_established(link))
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        link: u32,
        id: u8,
        header: &[u8],
        payload: Payload<'_>,
        token: Option<Token>,
    ) -> Result<Status> {
        let sent = dispatch!(&mut self.driver, driver => driver.send(link, id, header, payload, token));
        if !matches!(sent, Ok(Status::Done(()))) {
            self.keep_armed();
        }
        sent
    }

    pub fn send_series(&mut self, link: u32, series: Series<'_>, token: Token) -> Option<(usize, Status)> {
        let sent = dispatch!(&mut self.driver, driver => driver.send_series(link, series, token));
        if matches!(sent, Some((_, Status::InProgress))) {
            self.keep_armed();
        }
        sent
    }

    pub fn drain(&mut self, link: u32, delivered: bool, token: Token) -> Status {
        let status = dispatch!(&mut self.driver, driver => driver.drain(link, delivered, token));
        if status == Status::InProgress {
            self.keep_armed();
        }
        status
    }

    #[inline]
    pub fn transmit(&mut self) {
        // A ring holds nothing back.
        if self.rings().is_none() {
            self.end_round();
        }
        if self.has_notices() {
            self.keep_armed();
        }
    }

    /// [`transmit`](Self::transmit), for a round of progress, which goes on to deliver the notices.
    #[inline]
    pub fn end_round(&mut self) {
        dispatch!(&mut self.driver, driver => driver.transmit(&mut self.notices));
    }

    pub fn close(&mut self, link: u32, orderly: bool) {
        dispatch!(&mut self.driver, driver => driver.close(link, orderly, &mut self.notices));
        if self.closed_at.len() <= link as usize {
            self.closed_at.resize(link as usize + 1, 0);
        }
        self.closed_at[link as usize] = self.taken + self.notices.len() as u64;
        self.keep_armed();
    }

    pub fn offering(&mut self) -> Option<&mut dyn Offering> {
        dispatch!(&mut self.driver, driver => driver.offering())
    }

    pub fn bonding(&mut self) -> Option<&mut dyn Bonding> {
        dispatch!(&mut self.driver, driver => driver.bonding())
    }

    /// Runs `action` if the driver can read the rest of a frame in place.
    pub fn with_partials<T>(&mut self, action: impl FnOnce(&mut dyn Partials, &mut Notices) -> T) -> Option<T> {
        Some(action(dispatch!(&mut self.driver, driver => driver.partials())?, &mut self.notices))
    }

    /// Runs `action` if the driver has a device for one-sided operations.
    #[inline]
    pub fn with_rdma<T>(&mut self, action: impl FnOnce(&mut dyn Rdma) -> Option<T>) -> Option<T> {
        action(dispatch!(&mut self.driver, driver => driver.rdma())?).inspect(|_| self.keep_armed())
    }

    /// Runs `action` if the driver connects by socket address.
    pub fn with_sockets<T>(&mut self, action: impl FnOnce(&mut dyn Sockets) -> T) -> Option<T> {
        self.driver.sockets().map(action).inspect(|_| self.keep_armed())
    }

    /// Begins a round of receiving.
    #[inline(always)]
    pub fn poll(&mut self) {
        dispatch!(&mut self.driver, driver => driver.poll(&mut self.notices));
    }

    #[inline(always)]
    pub fn next_frame(&mut self) -> Option<Frame> {
        // Each driver's frame is taken apart by itself, so that the ring's stays in registers.
        let (link, id, bytes) = dispatch!(&mut self.driver, driver => {
            let Frame { link, id, bytes } = driver.next_frame(&mut self.notices)?;
            (link, id, bytes)
        });
        Some(Frame { link, id, bytes })
    }

    /// Queues a notice of the interface's own.
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
        self.keep_armed();
    }

    #[inline]
    pub fn notice_count(&self) -> usize {
        self.notices.len()
    }

    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front().inspect(|_| self.taken += 1)
    }

    /// Whether the notice that was taken last is from before a close of `link`, whose number may be in use again.
    pub fn is_stale(&self, link: u32) -> bool {
        self.closed_at.get(link as usize).is_some_and(|&last| self.taken <= last)
    }

    #[inline]
    pub fn is_at_rest(&self) -> bool {
        dispatch!(&self.driver, driver => driver.is_at_rest()) && !self.has_notices()
    }

    pub fn is_ready(&mut self) -> bool {
        self.has_notices() || self.wakeup.is_ready() || dispatch!(&mut self.driver, driver => driver.is_ready())
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        dispatch!(&self.driver, driver => driver.descriptor())
    }

    /// Arms, unless the caller or the driver has something to do.
    pub fn arm(&mut self, caller_is_idle: bool) -> bool {
        self.wakeup
            .arm(|| caller_is_idle && self.notices.is_empty() && dispatch!(&mut self.driver, driver => driver.arm()))
    }

    /// Follows a call that the arming, if there is one, may not cover.
    #[inline]
    pub fn keep_armed(&mut self) {
        if self.wakeup.is_on() {
            self.wakeup.after_call(|| self.notices.is_empty() && dispatch!(&mut self.driver, driver => driver.arm()));
        }
    }

    /// Follows a call that has left something for progress to do.
    pub fn wake_sleeper(&mut self) {
        self.wakeup.after_call(|| false);
    }

    #[inline]
    pub fn wakeup(&mut self) -> &mut Wakeup {
        &mut self.wakeup
    }
}
