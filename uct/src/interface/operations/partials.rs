//! Active messages whose rest is read straight to its destination, which saves a copy.

use ucs::ViewMut;

use super::Operations;
use crate::transport::{Notice, Partial};
use crate::types::{Endpoint, Token};

impl Operations {
    pub(crate) fn announce_partials(&mut self, id: u8) {
        self.backend.with_partials(|driver, _| driver.announce(id));
    }

    pub(crate) fn partial(&mut self, endpoint: Endpoint) -> Option<Partial> {
        let link = self.live_link(endpoint)?;
        self.backend.with_partials(|driver, _| driver.partial(link))?
    }

    pub(crate) fn read_partial(&mut self, endpoint: Endpoint, to: ViewMut<'_>) -> usize {
        let Some(link) = self.live_link(endpoint) else { return 0 };
        let count = self.backend.with_partials(|driver, notices| driver.read_partial(link, to, notices)).unwrap_or(0);
        if count > 0 {
            // So that the round counts it as work.
            self.backend.notify(Notice::Completed(Token::IGNORED, Ok(())));
        }
        count
    }

    fn live_link(&mut self, endpoint: Endpoint) -> Option<u32> {
        (self.connections.live(endpoint.link) == Some(endpoint)).then_some(endpoint.link)
    }
}
