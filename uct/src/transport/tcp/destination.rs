//! Where to connect to, by socket address or by name.

use std::net::SocketAddr;

use ucs::{Result, error};

/// Where a [`Listener`](crate::Listener) is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// Socket addresses, of which the first to answer is used.
    Addresses(Vec<SocketAddr>),
    /// `HOST:PORT`. The name is resolved in the background.
    Name(String),
    /// One socket address, called from a given address of this host, as a C client may ask.
    #[doc(hidden)]
    Bound {
        /// The caller's own address; port 0 lets the system choose.
        local: SocketAddr,
        /// The listener's.
        remote: SocketAddr,
    },
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self::Addresses(vec![address])
    }
}

impl From<&str> for Destination {
    fn from(text: &str) -> Self {
        text.trim().parse::<SocketAddr>().map_or_else(|_| Self::Name(text.trim().to_owned()), Self::from)
    }
}

impl Destination {
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Addresses(addresses) if addresses.is_empty() => {
                Err(error!(InvalidArgument, "there is no address to connect to"))
            }
            Self::Name(name)
                if name.rsplit_once(':').is_none_or(|(host, port)| host.is_empty() || port.parse::<u16>().is_err()) =>
            {
                Err(error!(InvalidArgument, "{name:?} is not of the form HOST:PORT"))
            }
            Self::Bound { local, remote } if local.is_ipv4() != remote.is_ipv4() => {
                Err(error!(InvalidArgument, "{local} and {remote} are of different address families"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_an_address_or_a_name_with_a_port() {
        assert_eq!(Destination::from(" [::1]:7 "), Destination::Addresses(vec!["[::1]:7".parse().unwrap()]));
        assert_eq!(Destination::from("localhost:7").check(), Ok(()));
        assert!(["localhost", ":7", "localhost:70000"].iter().all(|&text| Destination::from(text).check().is_err()));
    }
}
