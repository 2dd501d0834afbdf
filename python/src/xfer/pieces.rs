//! The pieces of a transfer, from arrays of offsets and lengths.

use std::sync::Arc;

use pyo3::PyClass;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rucx_xfer::Piece;
use rucx_xfer::device::Event;

use super::memory::{Memory, Registered, RemoteMemory};
use crate::buffer::Integers;
use crate::error::invalid;

/// A number for each piece, or one for all.
struct Column(Integers);

impl Column {
    fn of(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let numbers = Integers::of(name, object)?;
        if numbers.shape.len() > 1 {
            let shape = &numbers.shape;
            return Err(invalid(format!("{name} has the shape {shape:?}, expected one axis")));
        }
        match numbers.values.iter().position(|&value| value < 0) {
            Some(piece) => {
                Err(invalid(format!("{name} is {} for piece {piece}", numbers.values[piece])))
            }
            None => Ok(Self(numbers)),
        }
    }

    #[inline]
    fn get(&self, piece: usize) -> u64 {
        self.0.values[if self.0.shape.is_empty() { 0 } else { piece }].cast_unsigned()
    }
}

/// The same pieces in each of some pairs of a local and a remote memory.
pub(super) struct Pieces {
    // Dropped before `registered`, which keeps the buffers behind them.
    pairs: Vec<(Arc<rucx_xfer::Memory>, rucx_xfer::RemoteMemory)>,
    pub(super) registered: Vec<Arc<Registered>>,
    pub(super) peer: String,
    /// What a GPU must finish first.
    pub(super) queued_work: Option<Arc<dyn Event>>,
    /// The local offsets, the remote ones and the lengths.
    columns: [Column; 3],
    count: usize,
}

/// One object of a class, or a list or a tuple of them. `origin` says how to get one.
fn one_or_more<'py, T: PyClass>(
    object: &Bound<'py, PyAny>,
    origin: &str,
) -> PyResult<Vec<Bound<'py, T>>> {
    let one = |item: Bound<'py, PyAny>| match item.cast::<T>() {
        Ok(one) => Ok(one.clone()),
        Err(_) => Err(PyTypeError::new_err(format!("{origin}, not {}", item.get_type().name()?))),
    };
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object.try_iter()?.map(|item| one(item?)).collect()
    } else {
        Ok(vec![one(object.clone())?])
    }
}

impl Pieces {
    /// From the arguments of `Engine.read` and `Engine.write`, in their order.
    pub(super) fn new(arguments: [&Bound<'_, PyAny>; 5]) -> PyResult<Self> {
        let [local, local_offsets, remote, remote_offsets, lengths] = arguments;
        let py = local.py();
        let local = one_or_more::<Memory>(local, "local must be a Memory from register()")?;
        let origin = "remote must be a RemoteMemory from find_memory(...).wait()";
        let remote = one_or_more::<RemoteMemory>(remote, origin)?;
        if local.len() != remote.len() || local.is_empty() {
            let (locals, remotes) = (local.len(), remote.len());
            return Err(invalid(format!(
                "there are {locals} local and {remotes} remote memories, expected as many, and one at least"
            )));
        }
        let columns = [
            Column::of("local_offsets", local_offsets)?,
            Column::of("remote_offsets", remote_offsets)?,
            Column::of("lengths", lengths)?,
        ];
        let counts =
            Vec::from_iter(columns.iter().flat_map(|column| column.0.shape.first().copied()));
        let count = counts.first().copied().unwrap_or(1);
        if counts.iter().any(|&other| other != count) {
            return Err(invalid(format!(
                "the arrays of offsets and lengths differ in size: {counts:?}"
            )));
        }
        let registered = local.iter().map(|memory| memory.get().registered.get().cloned());
        let registered = registered.collect::<PyResult<Vec<_>>>()?;
        // A library's current stream is the same for all its arrays on one GPU.
        let mut events = local.iter().filter_map(|memory| memory.get().queued_work(py).transpose());
        let queued_work = events.next().transpose()?;
        let pairs = (registered.iter().zip(&remote))
            .map(|(local, remote)| Ok((local.memory()?, remote.get().memory.clone())))
            .collect::<PyResult<_>>()?;
        Ok(Self {
            pairs,
            registered,
            peer: remote[0].get().peer.clone(),
            queued_work,
            columns,
            count,
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Piece<'_>> {
        let [local_offsets, remote_offsets, lengths] = &self.columns;
        // One range rather than nested ones, so that the engine knows how many to expect.
        let (mut pair, mut piece) = (0, 0);
        (0..self.pairs.len().saturating_mul(self.count)).map(move |_| {
            if piece == self.count {
                (pair, piece) = (pair + 1, 0);
            }
            let ((local, remote), index) = (&self.pairs[pair], piece);
            piece += 1;
            let local = local.at(local_offsets.get(index) as usize);
            Piece::new(local, remote.at(remote_offsets.get(index)), lengths.get(index) as usize)
        })
    }
}
