//! Put and get: exact, within the stated limits, and never outside a key.

use rucx_testkit::{pattern, rdma};
use rucx_uct::*;

use crate::harness::{Case, Form, Pair, Side, assert_fails, sizes};
use crate::messages::{REACHABLE_LIMIT, cut, one_too_many};

crate::group!(rma:
    put_writes_exactly_its_range_by_the_end_of_a_flush,
    get_reads_exactly_its_range,
    pieces_are_gathered_and_scattered,
    an_access_beyond_a_limit_is_refused,
    many_unsignalled_puts_all_land,
    a_fence_orders_puts_messages_and_gets,
    ordinary_memory_is_reached_unless_mapping_is_needed,
    the_target_is_passive_unless_progress_is_needed,
    an_empty_region_takes_empty_accesses,
    an_access_outside_the_key_is_refused_at_once,
    a_forged_key_reaches_nothing,
    a_revoked_key_reaches_nothing,
);

const PUT: [Capabilities; 3] =
    [Capabilities::PUT_SHORT, Capabilities::PUT_BCOPY, Capabilities::PUT_ZCOPY];
const GET: [Capabilities; 3] =
    [Capabilities::GET_SHORT, Capabilities::GET_BCOPY, Capabilities::GET_ZCOPY];
/// Bytes on either side of an access that must not change. It is odd, to misalign the access.
const GUARD: usize = 67;

/// Puts `bytes`, overwrites the source as soon as that is allowed, and does not flush.
pub(crate) fn put(
    side: &mut Side,
    form: Form,
    bytes: &[u8],
    key: &RemoteKey,
    offset: u64,
) -> Result<()> {
    match form {
        Form::Short => side.retry(|core, to| core.put_short(to, bytes, key, offset)),
        Form::Bcopy => side.retry(|core, to| core.put_bcopy(to, &[bytes.into()], key, offset)),
        Form::Zcopy => {
            let source = side.expose(bytes.to_vec(), Access::READ);
            // SAFETY: `perform` waits for the completion.
            side.perform(|core, to, token| unsafe {
                core.put_zcopy(to, &[source.span()], key, offset, None, Some(token))
            })?;
            source.write(0, &vec![0xee; bytes.len()])
        }
    }
}

/// Gets `len` bytes, and checks that nothing around their destination changes.
fn get(side: &mut Side, form: Form, len: usize, key: &RemoteKey, offset: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0xaa; len + 2 * GUARD];
    let outcome = match form {
        Form::Short => side
            .retry(|core, to| core.get_short(to, &mut bytes[GUARD..][..len], key, offset))
            .map(|()| 0),
        Form::Bcopy => side.perform(|core, to, token| {
            // SAFETY: `perform` waits for the completion.
            unsafe {
                core.get_bcopy(to, &mut [(&mut bytes[GUARD..][..len]).into()], key, offset, token)
            }
        }),
        Form::Zcopy => {
            let region = side.expose(bytes, Access::READ);
            let outcome = side.perform(|core, to, token| {
                // SAFETY: `perform` waits for the completion.
                unsafe {
                    core.get_zcopy(
                        to,
                        &mut [region.span_mut().slice(GUARD, len)?],
                        key,
                        offset,
                        token,
                    )
                }
            });
            bytes = region.revoke().unwrap().into();
            outcome
        }
    };
    assert!(bytes[..GUARD] == [0xaa; GUARD] && bytes[GUARD + len..] == [0xaa; GUARD]);
    assert!(
        outcome.is_ok() || bytes.iter().all(|&byte| byte == 0xaa),
        "a failed get disclosed bytes"
    );
    outcome.map(|_| bytes[GUARD..][..len].to_vec())
}

pub(crate) fn contents(region: &RegionSlice) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn fill_target(far: &mut Side, seed: u64) {
    far.target().write(0, &pattern::bytes(seed, far.target().len())).unwrap();
}

pub(crate) fn check_target(far: &mut Side, seed: u64) {
    pattern::check(&contents(far.target()), seed);
}

pub(crate) fn put_writes_exactly_its_range_by_the_end_of_a_flush(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let limits = pair.near.attributes.put;
    for form in pair.near.forms(PUT) {
        let sizes = sizes(form.limit(&limits));
        let key = pair.target(sizes.last().unwrap() + 2 * GUARD);
        for len in sizes.into_iter().filter(|&len| len >= form.least(&limits)) {
            put(&mut pair.near, form, &pattern::bytes(len as u64, len), &key, GUARD as u64)
                .unwrap();
            pair.near.flush().unwrap();
            pair.far_alone(len, |far, len| {
                let around = far.target().slice(0, len + 2 * GUARD).unwrap();
                let bytes = contents(&around);
                pattern::check(&bytes[GUARD..][..len], len as u64);
                assert!(bytes[..GUARD] == [0; GUARD] && bytes[GUARD + len..] == [0; GUARD]);
                around.write(0, &vec![0; bytes.len()]).unwrap();
            });
        }
    }
}

pub(crate) fn get_reads_exactly_its_range(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let limits = pair.near.attributes.get;
    for form in pair.near.forms(GET) {
        let sizes = sizes(form.limit(&limits));
        let end = sizes.last().unwrap() + 5;
        let key = pair.target(end);
        pair.far(4, fill_target);
        for len in sizes.into_iter().filter(|&len| len >= form.least(&limits)) {
            pattern::check_at(
                &get(&mut pair.near, form, len, &key, (end - len) as u64).unwrap(),
                4,
                end - len,
            );
        }
    }
}

pub(crate) fn pieces_are_gathered_and_scattered(case: Case<'_>) {
    const LEN: usize = 100_000;
    let mut pair = Pair::new(case);
    let key = pair.target(LEN);
    let near = &mut pair.near;
    let (source, destination) = (near.operand(5, LEN), near.operand(6, LEN));

    let pieces = cut(source.span(), near.attributes.put.max_iov);
    // SAFETY: `perform` waits for the completion.
    near.perform(|core, to, token| unsafe {
        core.put_zcopy(to, &pieces, &key, 0, None, Some(token))
    })
    .unwrap();
    near.flush().unwrap();

    // The pieces lie in memory in reverse order.
    let lens: Vec<_> =
        cut(source.span(), near.attributes.get.max_iov).iter().map(Span::len).collect();
    let starts: Vec<_> = lens
        .iter()
        .scan(LEN, |end, len| {
            *end -= len;
            Some(*end)
        })
        .collect();
    let mut pieces: Vec<_> = starts
        .iter()
        .zip(&lens)
        .map(|(&at, &len)| destination.span_mut().slice(at, len).unwrap())
        .collect();
    // SAFETY: as above.
    near.perform(|core, to, token| unsafe { core.get_zcopy(to, &mut pieces, &key, 0, token) })
        .unwrap();
    let bytes = contents(&destination);
    for (at, len) in starts.into_iter().zip(lens) {
        pattern::check_at(&bytes[at..][..len], 5, LEN - at - len);
    }
    pair.far(5, check_target);
}

pub(crate) fn an_access_beyond_a_limit_is_refused(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let key = pair.target(64 << 10);
    let near = &mut pair.near;
    let (limits, memory) = (near.attributes.clone(), near.operand(0, 64 << 10));
    for form in near.forms(PUT).into_iter().filter(|form| form.limit(&limits.put) < 16 << 20) {
        assert_fails(
            put(near, form, &vec![0; form.limit(&limits.put) + 1], &key, 0),
            Status::InvalidParam,
        );
    }
    for form in near.forms(GET).into_iter().filter(|form| form.limit(&limits.get) < 16 << 20) {
        assert_fails(get(near, form, form.limit(&limits.get) + 1, &key, 0), Status::InvalidParam);
    }
    let excesses = |limits: &Limits| {
        let too_many = vec![memory.span().slice(0, 1).unwrap(); limits.max_iov + 1];
        let too_long = (limits.max_zcopy < REACHABLE_LIMIT)
            .then(|| one_too_many(memory.span(), limits.max_zcopy));
        [too_many].into_iter().chain(too_long)
    };
    for pieces in excesses(&limits.put) {
        // SAFETY: `perform` waits for the completion.
        let refused = near.perform(|core, to, token| unsafe {
            core.put_zcopy(to, &pieces, &key, 0, None, Some(token))
        });
        assert_fails(refused, Status::InvalidParam);
    }
    for pieces in excesses(&limits.get) {
        let mut pieces: Vec<_> =
            pieces.iter().map(|piece| memory.span_mut().slice(0, piece.len()).unwrap()).collect();
        // SAFETY: as above.
        let refused = near
            .perform(|core, to, token| unsafe { core.get_zcopy(to, &mut pieces, &key, 0, token) });
        assert_fails(refused, Status::InvalidParam);
    }
    pair.assert_usable();
}

pub(crate) fn many_unsignalled_puts_all_land(case: Case<'_>) {
    const PIECE: usize = 100;
    let len = PIECE * rdma::rounds(20_000, 1500);
    let mut pair = Pair::new(case);
    let (key, source) = (pair.target(len), pair.near.operand(7, len));
    for offset in (0..len).step_by(PIECE) {
        let piece = [source.span().slice(offset, PIECE).unwrap()];
        // SAFETY: `source` outlives the flush.
        let _ = pair
            .near
            .retry(|core, to| unsafe {
                core.put_zcopy(to, &piece, &key, offset as u64, None, None)
            })
            .unwrap();
    }
    pair.near.flush().unwrap();
    pair.far_alone(7, check_target);
}

pub(crate) fn a_fence_orders_puts_messages_and_gets(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let len = pair.near.attributes.put.max_bcopy.min(50_000);
    let (key, form) = (pair.target(len), *pair.near.forms(GET).last().unwrap());
    for seed in (0..rdma::rounds(60, 10)).step_by(2) {
        let check = |far: &mut Side, seed| {
            far.expect(seed, 0);
            check_target(far, seed);
        };
        pair.both(seed, check, |near| {
            for seed in [seed + 1, seed] {
                put(near, Form::Bcopy, &pattern::bytes(seed, len), &key, 0).unwrap();
                near.retry(Core::fence).unwrap();
            }
            near.send(Form::Short, seed, 0);
            pattern::check(&get(near, form, len, &key, 0).unwrap(), seed);
        });
    }
}

pub(crate) fn ordinary_memory_is_reached_unless_mapping_is_needed(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let packed = pair.far((), |far, ()| {
        far.target.insert(far.expose(vec![0; 1000], Access::ALL)).key().to_bytes()
    });
    let (key, near) = (RemoteKey::from_bytes(&packed).unwrap(), &mut pair.near);
    let reached = !near.has(Capabilities::RMA_NEEDS_MAPPING);
    assert_eq!(near.core.reaches(near.endpoint(), &key), reached);
    assert_eq!(near.domain().attributes().flags.contains(DomainFlags::REG), reached);

    let outcome = put(near, Form::Bcopy, &pattern::bytes(8, 1000), &key, 0);
    if reached {
        outcome.and_then(|()| near.flush()).unwrap();
        pattern::check(&get(near, Form::Bcopy, 1000, &key, 0).unwrap(), 8);
        pair.far(8, check_target);
    } else {
        assert!(!outcome.unwrap_err().cause().is_empty());
    }
    pair.assert_usable();
}

pub(crate) fn the_target_is_passive_unless_progress_is_needed(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let key = pair.target(1000);
    pair.pause_far(true);
    put(&mut pair.near, Form::Bcopy, &pattern::bytes(9, 1000), &key, 0).unwrap();
    let flush = pair.near.try_post(Core::flush).unwrap();
    if pair.near.has(Capabilities::RMA_NEEDS_PROGRESS) {
        std::thread::sleep(std::time::Duration::from_millis(50));
        pair.near.progress();
        assert!(
            pair.near.log.pending.contains(&flush),
            "the flush ended before the bytes were there"
        );
        pair.pause_far(false);
    }
    pair.near.complete(flush).unwrap();
    pattern::check(&get(&mut pair.near, Form::Bcopy, 1000, &key, 0).unwrap(), 9);
    pair.far_alone(9, check_target);
}

pub(crate) fn an_empty_region_takes_empty_accesses(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let (key, near) = (pair.target(0), &mut pair.near);
    for form in near.forms(PUT) {
        put(near, form, &[], &key, 0).unwrap();
        assert_fails(put(near, form, &[1], &key, 0), Status::OutOfRange);
    }
    for form in near.forms(GET) {
        get(near, form, 0, &key, 0).unwrap();
        assert_fails(get(near, form, 1, &key, 0), Status::OutOfRange);
    }
    near.flush().unwrap();
}

/// Registers the middle 64 bytes of a patterned buffer, and returns the key.
fn expose_middle(pair: &mut Pair, access: Access) -> Vec<u8> {
    pair.far(access.bits(), |far, access| {
        let memory = pattern::bytes(10, 64 + 2 * GUARD).leak();
        let access = Access::from_bits_retain(access);
        // SAFETY: the memory is leaked, and from now on is used only through this pointer.
        let region = unsafe {
            far.context.expose_raw(memory.as_mut_ptr().add(GUARD), 64, MemoryKind::Host, access)
        };
        far.domain().attach(region.as_ref().unwrap()).unwrap();
        far.target.insert(region.unwrap()).key().to_bytes()
    })
}

fn check_middle_and_guards(far: &mut Side, (): ()) {
    // SAFETY: `expose_middle` leaked this much around the region, and no access is under way.
    pattern::check(
        unsafe { std::slice::from_raw_parts(far.target().as_ptr().sub(GUARD), 64 + 2 * GUARD) },
        10,
    );
}

pub(crate) fn an_access_outside_the_key_is_refused_at_once(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let write_only = RemoteKey::from_bytes(&expose_middle(&mut pair, Access::WRITE)).unwrap();
    for form in pair.near.forms(GET) {
        assert_fails(get(&mut pair.near, form, 8, &write_only, 0), Status::Rejected);
    }
    for form in pair.near.forms(PUT) {
        for (len, offset) in [(1, 64), (2, 63), (2, u64::MAX), (0, 65)] {
            assert_fails(
                put(&mut pair.near, form, &vec![0; len], &write_only, offset),
                Status::OutOfRange,
            );
        }
    }
    pair.near.flush().unwrap();
    pair.far((), check_middle_and_guards);

    let packed = expose_middle(&mut pair, Access::READ);
    let read_only = RemoteKey::from_bytes(&packed).unwrap();
    for form in pair.near.forms(PUT) {
        assert_fails(put(&mut pair.near, form, &[0], &read_only, 0), Status::Rejected);
    }
    for form in pair.near.forms(GET) {
        assert_fails(get(&mut pair.near, form, 65, &read_only, 0), Status::OutOfRange);
    }
    (0..packed.len()).for_each(|len| {
        drop(assert_fails(RemoteKey::from_bytes(&packed[..len]), Status::InvalidAddr))
    });
    pair.assert_usable();
    pair.far((), check_middle_and_guards);
}

/// Checks that the target turns down a put, and on a new connection a get, that the sender allowed.
fn assert_target_refuses(pair: &mut Pair, key: &RemoteKey, len: usize, also_get: bool) {
    let refusal = |error: Error| {
        let statuses =
            [Status::InvalidAddr, Status::OutOfRange, Status::Rejected, Status::Unsupported];
        assert!(statuses.contains(&error.status()) && !error.cause().is_empty(), "{error:?}");
    };
    refusal(
        put(&mut pair.near, Form::Bcopy, &vec![0; len], key, 0)
            .and_then(|()| pair.near.flush())
            .unwrap_err(),
    );
    // On an adapter, a refusal ends the connection.
    pair.reconnect();
    if also_get {
        refusal(get(&mut pair.near, Form::Bcopy, len, key, 0).unwrap_err());
        pair.reconnect();
    }
}

pub(crate) fn a_forged_key_reaches_nothing(case: Case<'_>) {
    // Places in a packed key.
    const SECRET: usize = 12;
    const LEN: usize = 28;
    const RIGHTS: usize = 36;
    const ADAPTER_KEY: usize = 48;
    let forge = |mut packed: Vec<u8>, changes: &[(usize, u8)]| {
        changes
            .iter()
            .for_each(|&(at, bits)| packed.get_mut(at).into_iter().for_each(|byte| *byte ^= bits));
        RemoteKey::from_bytes(&packed).unwrap()
    };
    let mut pair = Pair::new(case);

    let packed = expose_middle(&mut pair, Access::ALL);
    let (unknown, longer) =
        (forge(packed.clone(), &[(SECRET, 1), (ADAPTER_KEY, 1)]), forge(packed, &[(LEN, 1)]));
    assert_eq!(longer.len(), 65);
    assert_target_refuses(&mut pair, &unknown, 64, true);
    assert_target_refuses(&mut pair, &longer, 65, true);
    pair.far((), check_middle_and_guards);

    let writable = forge(expose_middle(&mut pair, Access::READ), &[(RIGHTS, Access::WRITE.bits())]);
    assert!(writable.access().contains(Access::WRITE));
    assert_target_refuses(&mut pair, &writable, 64, false);
    pair.far((), check_middle_and_guards);

    // Allocated memory takes another path where it is mapped.
    let packed = pair.far(64, Side::expose_target);
    pair.far(11, fill_target);
    assert_target_refuses(
        &mut pair,
        &forge(packed.clone(), &[(SECRET, 1), (ADAPTER_KEY, 1)]),
        64,
        true,
    );
    assert_target_refuses(&mut pair, &forge(packed, &[(LEN, 1)]), 65, true);
    pair.far(11, check_target);
}

pub(crate) fn a_revoked_key_reaches_nothing(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let key = pair.target(64);
    put(&mut pair.near, Form::Bcopy, &pattern::bytes(12, 64), &key, 0).unwrap();
    pair.near.flush().unwrap();
    // The same memory comes back under a new key.
    pair.far((), |far, ()| {
        let buffer = far.target.take().unwrap().revoke().unwrap();
        far.target = Some(far.expose(buffer, Access::ALL));
    });
    assert_target_refuses(&mut pair, &key, 64, true);
    pair.far(12, check_target);
}
