//! The fuzz target of this layer: two real ranks, of which one also forges data. See
//! `testing/fuzz`.

use std::sync::LazyLock;

use rucx_ucp::raw::{ActiveHeader, Data, Posted, SendMode};
use rucx_ucp::{Context, Span};
use rucx_ucs::fuzzing::{Script, check_error, until};

use super::{Engine, Resources, TaggedMessage, TaggedState, Task};
use crate::call::{Buffer, Call, Collective, Signature};
use crate::error::aborted;
use crate::local::ControlBlock;
use crate::memory::{Part, WritableSpan, unbind};
use crate::worker::{Tag, Worker};
use crate::{DataType, ReduceOp};

const BUFFER_BYTES: usize = 600_000;

/// For ranks that share memory, and for ranks that count as two hosts.
static CONTEXTS: LazyLock<[Context; 2]> = LazyLock::new(rucx_ucp::raw::fuzzing::contexts);

/// Runs collectives while rank 1 scribbles on its control block, and forges messages and notices.
pub fn collectives(input: &[u8]) {
    let script = &mut Script(input);
    let context = &CONTEXTS[usize::from(script.flag())];
    let memory = [(); 2].map(|()| {
        let allocation = crate::worker::allocate(context, 2 * BUFFER_BYTES).unwrap();
        let plain = context.expose(vec![0; 2 * BUFFER_BYTES], rucx_ucp::Access::empty()).unwrap();
        [allocation, plain]
    });
    let mut forgeries = Vec::new();
    let workers = [(); 2].map(|()| Worker::reserve(context).unwrap());
    let all_resources = workers.map(|worker| Resources::new(&worker).unwrap());
    let addresses = all_resources.each_ref().map(Resources::address);
    crate::shrink::fuzz_message(&script.fields(&[0, 1], &[&addresses[1]]));
    // A damaged address is only parsed, since its address could lead anywhere.
    let _ = super::resources::RankAddress::parse(&script.damage(addresses[1].clone()))
        .inspect_err(check_error);
    let mut all_resources = all_resources.into_iter();
    let mut ranks =
        [0, 1].map(|rank| Engine::new(all_resources.next().unwrap(), rank, &addresses).unwrap());
    let run = |ranks: &mut [Engine]| {
        context.uct().async_context().poll();
        ranks.iter_mut().for_each(|rank| _ = rank.progress());
    };
    until("the connections", || {
        run(&mut ranks[..1]);
        ranks[1].local.p2p().progress();
        ranks[1].local.p2p().is_connected(0).unwrap()
    });

    let mut headers = vec![Signature { count: 1, ..Signature::of(Collective::AllGather) }.header()];
    while let Some(step) = script.step(13).filter(|_| ranks[0].failure().is_none()) {
        let known = [&[1, 2, 3][..], headers.last().unwrap()].concat();
        match step {
            0..3 => {
                let (signature, kind) = (signature(script), usize::from(script.flag()));
                headers.push(signature.header());
                for (rank, engine) in
                    ranks.iter_mut().enumerate().filter(|it| it.1.failure().is_none())
                {
                    let buffer = WritableSpan::from(&*memory[rank][kind]);
                    // SAFETY: the memory outlives the engines.
                    let call = unsafe { call(signature, rank, buffer) };
                    engine.submit([Task::Collective(call, None)]);
                }
            }
            3..6 => {
                let anywhere = script.size() % ControlBlock::LEN;
                let starts = [0, 128, 256, 1024, 2048, 3072, 4096, 8320, anywhere];
                let offset = script.pick(starts) + 8 * usize::from(script.u8() % 8);
                let _ = ranks[1]._control.write(offset, &script.fields(&known, &[]));
            }
            6 | 7 => {
                let (class, low) = (script.pick([0, 1, 2, 3]), script.u8() % 12);
                let header = headers.last().unwrap().map(u64::to_le_bytes);
                forgeries.push(script.fields(&known, &[header.as_flattened()]));
                let data = Data::contiguous(Span::from(forgeries.last().unwrap()));
                let mut p2p = ranks[1].local.p2p();
                let Ok(endpoint) = p2p.connect(0) else { break };
                let (from, to) = (p2p.client().id(), p2p.address(0).1);
                let route = [from.0 << 16 | 1, to.0 << 16].map(u64::to_le_bytes);
                // The tag, the type and the charge of a tagged message. Control messages ignore them.
                let envelope = [u64::from(script.u8() % 2), u64::from(script.u8()) & 0x113];
                let route = [route, envelope.map(u64::to_le_bytes)];
                let control = ActiveHeader::new(low.into(), 0, route.as_flattened().as_flattened());
                let tag = Tag::new(to, 1).0 | class << 6 | u64::from(low);
                let core = &mut p2p.client().worker().lock().core;
                // SAFETY: the forgeries outlive the engines, and so their workers.
                let sent = unsafe {
                    match class {
                        3 => core.am_send(endpoint, control, data, SendMode::Eager),
                        _ => core.tag_send(endpoint, tag, data, SendMode::Auto),
                    }
                };
                if let Ok(Posted::Pending(request)) = sent {
                    core.detach(request);
                }
            }
            8 => run(&mut ranks[..1]),
            9 => run(&mut ranks[1..]),
            10 => {
                let buffer =
                    WritableSpan::from(&*memory[0][1]).part(0..script.size().min(BUFFER_BYTES));
                ranks[0].begin_tagged(TaggedMessage {
                    data_type: script.pick([DataType::I8, DataType::I32]),
                    // SAFETY: the memory outlives the engines.
                    buffer: Buffer::Receive(unsafe { buffer.unbind() }),
                    state: TaggedState::new(script.flag().then_some(1), u64::from(script.u8() % 2)),
                    exclusion: None,
                });
            }
            _ => (0..8).for_each(|_| run(&mut ranks)),
        }
    }

    let [mut victim, mut rogue] = ranks;
    rogue.fail(aborted(1));
    drop(rogue);
    until("the victim to finish or fail", || {
        run(std::slice::from_mut(&mut victim));
        !victim.has_work()
    });
    victim.failure().iter().for_each(check_error);
}

fn signature(script: &mut Script<'_>) -> Signature {
    use Collective::*;
    let collective = script.pick([
        AllReduce,
        Broadcast,
        Reduce,
        ReduceScatter,
        Gather,
        Scatter,
        AllGather,
        AllToAll,
    ]);
    let (data_type, op) =
        (script.any_of(DataType::ALL).unwrap(), script.any_of(ReduceOp::ALL).unwrap());
    let op = if op.supports(data_type) { op } else { ReduceOp::Sum };
    let (root, count) = (usize::from(script.flag()), script.size() / data_type.bytes());
    Signature { collective, data_type, op, root, count }
}

/// A rank's part in `signature`, with its input and its output in the two halves of `buffer`.
///
/// # Safety
///
/// The buffer must last as long as the result is used.
unsafe fn call(signature: Signature, rank: usize, buffer: WritableSpan<'_>) -> Call<'static> {
    let input_len = if signature.senders(2).contains(&rank) { signature.input_len(2) } else { 0 };
    let blocks = usize::from(signature.receives(rank)) << u8::from(signature.collective.gathers());
    let output = buffer.part(BUFFER_BYTES..BUFFER_BYTES + blocks * signature.block_len());
    // SAFETY: passed on to the caller.
    unsafe {
        Call { signature, input: unbind(buffer.part(0..input_len).span()), output: output.unbind() }
    }
}
