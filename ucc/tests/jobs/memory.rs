//! Allocated, registered and staged buffers, and windows.

use rucx_testkit::{Usage, group, patience};
use rucx_ucc::{ErrorClass, InPlace, ReduceOp, Staging, Status};

use crate::{ONE_HOST, context, each, join, near_and_far, ranks};

#[test]
fn an_array_is_filled_and_read_without_a_vector() {
    let communicator = &ranks(1, ONE_HOST)[0];
    for (len, given) in [(0, 5), (512, 512), (1300, 1025), (1300, 2000)] {
        let array = communicator.allocate::<u32>(len).unwrap();
        let mut numbers = 1..=given;
        array.fill_from(&mut numbers).unwrap();
        let expected = (1..=given).chain(std::iter::repeat(0)).take(len);
        assert!(array.iter().unwrap().eq(expected));
        assert_eq!(numbers.count(), (given as usize).saturating_sub(len));
    }
}

#[test]
fn a_window_is_an_operand_and_shows_the_neighbours_parts() {
    near_and_far(3, |communicator| {
        let rank = communicator.rank();
        // Rank 0 offers part of an allocation, and the others heap memory.
        let array = match rank {
            0 => communicator.allocate(60_000).unwrap().slice(10_000..60_000).unwrap(),
            _ => communicator.register(vec![rank as i32; 50_000]).unwrap(),
        };
        let window = communicator.register_window(&array, patience()).unwrap();
        for peer in 0..3 {
            let seen = window.part_of(peer).map(|part| part.to_vec().unwrap());
            assert!(
                seen == communicator
                    .local_ranks()
                    .contains(&peer)
                    .then(|| vec![peer as i32; 50_000])
            );
        }
        communicator.all_reduce(InPlace, &*window, ReduceOp::Sum).wait(patience()).unwrap();
        let array = communicator.deregister_window(window, patience()).unwrap();
        assert!(array.to_vec().unwrap() == [3; 50_000]);
    });
}

#[test]
fn a_window_must_be_symmetric() {
    each(ranks(2, ONE_HOST), |communicator| {
        let array = communicator.allocate::<f32>(10 + communicator.rank()).unwrap();
        let error = communicator.register_window(&array, patience()).unwrap_err();
        assert_eq!(ErrorClass::of(&error), ErrorClass::InvalidUsage);
        assert!(
            error.cause().contains("count 10") && error.cause().contains("count 11"),
            "{error}"
        );
        communicator.barrier().wait(patience()).unwrap();
    });
}

#[test]
fn an_array_checks_its_bounds_and_comes_back_as_the_same_vector() {
    let communicator = ranks(1, ONE_HOST).remove(0);
    let vector = vec![1_u64, 2, 3];
    let address = vector.as_ptr();
    let array = communicator.register(vector).unwrap();
    array.slice(1..3).unwrap().write(1, &[7]).unwrap();
    assert_eq!(array.slice(2..4).unwrap_err().status(), Status::OutOfRange);
    assert_eq!(array.read(2, &mut [0; 2]).unwrap_err().status(), Status::OutOfRange);
    assert!(
        array.write(usize::MAX, &[0]).is_err() && communicator.allocate::<u64>(usize::MAX).is_err()
    );
    let vector = array.deregister().unwrap();
    assert_eq!((vector.as_ptr(), &vector[..]), (address, &[1, 2, 7][..]));
    assert_eq!(
        communicator.allocate::<u8>(1).unwrap().deregister().unwrap_err().status(),
        Status::InvalidParam
    );
}

#[test]
fn a_staged_buffer_is_kept_until_it_is_too_short() {
    let communicator = ranks(1, ONE_HOST).remove(0);
    let staged = |which, count| communicator.staged_buffer::<f32>(which, count).unwrap();
    let first = staged(Staging::Send, 100);
    assert_eq!(staged(Staging::Send, 50).as_ptr(), first.as_ptr());
    assert_ne!(staged(Staging::Receive, 50).as_ptr(), first.as_ptr());
    assert_eq!(staged(Staging::Send, 200).len(), 200);
}

/// Staging memory is mapped on first use, so a collective that maps none has not used it.
#[test]
fn allocated_buffers_skip_the_staging_memory() {
    group(2, (), |mut member, ()| {
        let communicator = join(&mut member, &context(ONE_HOST));
        let array = communicator.allocate::<f32>(1 << 18).unwrap();
        let window = communicator.register_window(&array, patience()).unwrap();
        communicator.suspend(patience()).and_then(|()| communicator.resume(patience())).unwrap();
        let before = Usage::now().shared_mappings;
        communicator.all_reduce(InPlace, &*window, ReduceOp::Sum).wait(patience()).unwrap();
        assert_eq!(Usage::now().shared_mappings, before);
        member.barrier();
        communicator
            .all_reduce(InPlace, vec![0.0_f32; 1 << 18], ReduceOp::Sum)
            .wait(patience())
            .unwrap();
        assert_eq!(Usage::now().shared_mappings, before + 1);
        member.barrier();
    });
}

#[test]
fn a_window_has_what_earlier_operations_wrote_to_its_array() {
    each(ranks(2, ONE_HOST), |communicator| {
        let array = communicator.register(vec![1_u32; 100_000]).unwrap();
        drop(communicator.all_reduce(InPlace, array.clone(), ReduceOp::Sum).start());
        let window = communicator.register_window(&array, patience()).unwrap();
        assert!(window.to_vec().unwrap() == [2; 100_000]);
    });
}

#[test]
fn writing_to_an_array_during_a_reduction_spoils_only_what_is_written() {
    const COUNT: usize = 4099;
    crate::each(crate::ranks(3, crate::ONE_HOST), |communicator| {
        let array = communicator.allocate::<u32>(COUNT).unwrap();
        for round in 0..20 {
            array.fill_from(std::iter::repeat(round)).unwrap();
            let sum = rucx_ucc::ReduceOp::Sum;
            let request = communicator.all_reduce(rucx_ucc::InPlace, array.clone(), sum).start();
            while !request.test() {
                (0..COUNT).step_by(5).for_each(|index| array.write(index, &[u32::MAX]).unwrap());
                std::thread::yield_now();
            }
            request.wait(rucx_testkit::patience()).0.unwrap();
            let mut untouched =
                array.iter().unwrap().enumerate().filter(|(index, _)| index % 5 != 0);
            assert!(untouched.all(|(_, sum)| sum == 3 * round));
        }
    });
}
