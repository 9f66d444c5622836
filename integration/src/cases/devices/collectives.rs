//! Collectives on device memory, beside a rank that has host memory.

use bytemuck::cast_slice;
use fabric_async::device::Interface;
use fabric_async::job::{Group, Reduction};
use fabric_async::{Access, ErrorKind};

use super::{CHUNK, HostDevice, reaches_devices};
use crate::cases::memory::assert_fails;
use crate::harness::{Outcome, Row, cases, grouped, join_all};

cases! {
    |row| grouped(row) && (reaches_devices(row) || row.provider == "local") => [
        collectives_pass_between_a_device_and_a_host,
    ],
}

async fn collectives_pass_between_a_device_and_a_host(row: Row) -> Outcome {
    let device = HostDevice::new(Interface::Cuda(0));
    let builder = Group::builder()
        .provider(row.provider)
        .for_device(device.clone());
    let [a, b] = <[_; 2]>::try_from(join_all(vec![builder; 2]).await?).expect("there are two");
    let region = |words: Vec<u32>| {
        a.endpoint()
            .register(device.holding(cast_slice(&words)), Access::empty())
    };
    let (on_device, half) = (a.on_device::<u32>(), CHUNK / 2 + 1);
    let (whole, part) = (
        region(vec![1; 2 * half]).await?,
        region(vec![0; half]).await?,
    );
    let holds = |region, words: &[u32]| device.read(region) == cast_slice::<u32, u8>(words);
    let halves = |first, second| [vec![first; half], vec![second; half]].concat();

    let mut host = halves(2, 4);
    tokio::try_join!(
        on_device.all_reduce(&whole, Reduction::Sum),
        b.all_reduce(&mut host, Reduction::Sum)
    )?;
    assert!(host == halves(3, 5) && holds(&whole, &host));
    let ((), share) = tokio::try_join!(
        on_device.reduce_scatter(&whole, &part, Reduction::Sum),
        b.reduce_scatter(&host, Reduction::Sum)
    )?;
    assert!(share == vec![10; half] && holds(&part, &vec![6; half]));
    let ((), all) = tokio::try_join!(on_device.all_gather(&part, &whole), b.all_gather(&share))?;
    assert!(all == halves(6, 10) && holds(&whole, &all));
    let ((), column) = tokio::try_join!(on_device.all_to_all(&whole, &whole), b.all_to_all(&host))?;
    assert!(column == halves(10, 5) && holds(&whole, &halves(6, 3)));
    tokio::try_join!(
        on_device.reduce(&whole, &whole, Reduction::Max, 0),
        b.reduce(&host, Reduction::Max, 0)
    )?;
    assert!(holds(&whole, &halves(6, 5)));
    tokio::try_join!(
        on_device.scan(&whole, Reduction::Sum),
        b.scan(&mut host, Reduction::Sum)
    )?;
    assert!(host == halves(9, 10) && holds(&whole, &halves(6, 5)));
    tokio::try_join!(on_device.broadcast(&whole, 1), b.broadcast(&mut host, 1))?;
    assert!(holds(&whole, &halves(9, 10)));

    // One that is dropped still gives the others its data.
    drop(on_device.gather(&part, &part, 1));
    assert!(b.gather(&share, 1).await? == Some(halves(6, 10)));

    assert_fails(
        on_device.all_gather(&part, &part).await,
        ErrorKind::InvalidInput,
    );
    assert_fails(b.all_gather(&share).await, ErrorKind::InvalidInput);
    Ok(())
}
