//! Frames that were given to a path while it was being tried. Its transport sends them, with no further call, if the
//! set-up succeeds. If that fails it has sent none, and they go on the path that takes over.

use ucs::{Result, View};
use uct::raw::RawOperations;
use uct::{Status, Token};

/// As many as a new connection takes, which is eight on verbs.
#[derive(Default)]
pub struct EarlyFrames(Vec<(u8, Vec<u8>, Token)>);

impl EarlyFrames {
    #[cold]
    pub fn keep(&mut self, id: u8, prefix: &[u8], bytes: View<'_>, token: Option<Token>) {
        self.0.push((id, [prefix, &bytes.to_vec()].concat(), token.unwrap_or(Token::IGNORED)));
    }

    /// Sends them on a new connection, which has room for so few.
    pub fn resend(self, interface: &mut uct::Operations, endpoint: uct::Endpoint) -> Result<()> {
        for (id, bytes, token) in self.0 {
            if interface.am_zcopy(endpoint, id, &[], &bytes, Some(token))? == Status::Done(()) {
                interface.report_done(token);
            }
        }
        Ok(())
    }
}
