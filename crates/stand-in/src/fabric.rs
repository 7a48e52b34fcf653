//! The card's link to other cards, which carries RC and UD traffic.

use std::path::PathBuf;

use shunt_model::{Address, Card};
use shunt_sys::Result;

/// The fabric that a card joins when it first needs one.
pub(crate) struct Fabric {
    /// The fabric's directory and the card's address in it, until the card has joined.
    pending: Option<(PathBuf, Address)>,
}

impl Fabric {
    pub(crate) fn new(directory: PathBuf, address: Address) -> Self {
        Self { pending: Some((directory, address)) }
    }

    /// Does nothing if `card` has joined already. A failure is explained in `complaints`.
    pub(crate) fn join(&mut self, card: &mut Card, complaints: &mut Vec<String>) -> Result<()> {
        let Some((directory, address)) = &self.pending else { return Ok(()) };
        if let Err(error) = card.join_fabric(address.clone(), Some(directory)) {
            complaints.push(format!("cannot join the fabric {}: {error}", directory.display()));
            return Err(error.errno());
        }
        self.pending = None;
        Ok(())
    }
}
