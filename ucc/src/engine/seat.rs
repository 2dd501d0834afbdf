//! What a rank makes before it knows the others, and the card with which it introduces itself.

use rucx_ucp::raw::Core;
use rucx_ucp::{Address, Context, Region, RemoteKey};
use rucx_ucs::Result;
use rucx_ucs::net::HostId;
use rucx_ucs::wire::{Reader, put_block};

use crate::desk::{Board, allocate};

const MARK: u8 = b'C';
/// Covers the card, the board, and every protocol of this crate.
const VERSION: u8 = 2;

pub(crate) struct Seat {
    pub(super) core: Core,
    pub(super) board: Region,
}

pub(super) struct Card {
    pub(super) address: Address,
    pub(super) board: RemoteKey,
    /// Ranks in different places cannot share memory. Those in one place have to try.
    pub(super) place: Vec<u8>,
}

impl Seat {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            core: Core::new(context, &Default::default())?,
            board: allocate(context, Board::LEN)?,
        })
    }

    pub(crate) fn card(&self) -> Vec<u8> {
        let mut card = vec![MARK, VERSION];
        for block in [self.core.address().to_bytes(), self.board.key().to_bytes(), self.place()] {
            put_block(&mut card, &block);
        }
        card
    }

    /// The running kernel and the network namespace, in which shm's sockets have their names.
    fn place(&self) -> Vec<u8> {
        if !self.core.context().config().allows_transport("shm") || !self.board.key().is_mappable()
        {
            return self.core.address().worker_id().to_le_bytes().to_vec();
        }
        HostId::current().to_bytes().to_vec()
    }
}

impl Card {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "introduction of a rank");
        reader.expect_format(MARK, VERSION)?;
        Ok(Self {
            address: Address::from_bytes(reader.block()?)?,
            board: RemoteKey::from_bytes(reader.block()?)?,
            place: reader.block()?.to_vec(),
        })
    }
}
