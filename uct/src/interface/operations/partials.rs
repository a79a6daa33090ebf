//! Active messages whose rest is read straight to its destination, which saves a copy.

use ucs::ViewMut;

use super::Operations;
use crate::transport::{Notice, Partial};
use crate::types::{Endpoint, Token};

impl Operations {
    pub(crate) fn announce_partials(&mut self, id: u8) {
        self.backend.with_partials(|driver, _| {
            driver.announce(id);
            Some(())
        });
    }

    pub(crate) fn partial(&mut self, endpoint: Endpoint) -> Option<Partial> {
        self.connections.live(endpoint.link).filter(|&live| live == endpoint)?;
        self.backend.with_partials(|driver, _| driver.partial(endpoint.link))
    }

    pub(crate) fn read_partial(&mut self, endpoint: Endpoint, to: ViewMut<'_>) -> usize {
        let count = self.partial(endpoint).and_then(|_| {
            self.backend.with_partials(|driver, notices| Some(driver.read_partial(endpoint.link, to, notices)))
        });
        if count > Some(0) {
            // So that the round counts it as work.
            self.backend.notify(Notice::Completed(Token::IGNORED, Ok(())));
        }
        count.unwrap_or(0)
    }
}
