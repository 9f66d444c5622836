//! Two hosts on one machine: network namespaces that two pairs of virtual interfaces join.
//!
//! On `ethN`, for N of 0 and 1, the near host is 198.18.N.1 and the far one 198.18.N.2. A role's
//! libfabric is confined to `eth0`. A [`Host`] starts with nothing but loopback instead.

use anyhow::{Context, ensure};
use tokio::process::Command;

use super::{Child, Outcome, Row};

/// Runs a role on the near host. The namespaces need no privilege, and end with their processes.
pub(crate) async fn on_the_near_host(row: Row, role: &str) -> Outcome {
    let script = script(1, "ip link add name eth$n type veth peer name far$n", ":");
    let launcher = ["unshare", "--map-root-user", "--net", "sh", "-ec", &script];
    let finished = Child::launch(row, role, &launcher)?.finish().await;
    finished
        .context("on a host that needs user namespaces, and ip from the Debian package iproute2")
}

/// Runs a role on a host of its own, whose sockets start with receive buffers of 2 MiB.
pub(crate) async fn with_large_socket_buffers(row: Row, role: &str) -> Outcome {
    let script = r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo up
        echo 4096 2097152 6291456 >/proc/sys/net/ipv4/tcp_rmem
        exec "$0""#;
    let launcher = ["unshare", "--map-root-user", "--net", "sh", "-ec", script];
    Child::launch(row, role, &launcher)?.finish().await
}

/// Runs a role that may make [`Host`]s.
pub(crate) async fn with_hosts(row: Row, role: &str) -> Outcome {
    let launcher = ["unshare", "--map-root-user", "--net"];
    Child::launch(row, role, &launcher)?.finish().await
}

/// A role in network and mount namespaces of its own, whose libfabric may use any interface.
pub(crate) struct Host(pub(crate) Child);

impl Host {
    pub(crate) async fn start(row: Row, role: &str) -> anyhow::Result<Self> {
        Self::start_with(row, role, &[]).await
    }

    /// Each of `variables` is a `NAME=VALUE` for its environment.
    pub(crate) async fn start_with(
        row: Row,
        role: &str,
        variables: &[&str],
    ) -> anyhow::Result<Self> {
        let script = r#"PATH="$PATH:/usr/sbin:/sbin"
            ip link set lo up
            mount -t sysfs sysfs /sys
            mount -t tmpfs tmpfs /run
            echo '127.0.0.1 localhost' >/run/hosts
            echo 'hosts: files' >/run/nsswitch.conf
            echo 'multi on' >/run/host.conf
            for file in hosts nsswitch.conf host.conf; do mount --bind /run/$file /etc/$file; done
            echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
            unset FI_TCP_IFACE
            echo ready
            exec "$0""#;
        let launcher = [
            &["env"],
            variables,
            &["unshare", "--net", "--mount", "sh", "-ec", script],
        ]
        .concat();
        let mut child = Child::launch(row, role, &launcher)?;
        ensure!(child.read_line().await? == "ready");
        Ok(Self(child))
    }

    /// Joins the two with a link that each calls `eth0`.
    pub(crate) async fn connect(&self, other: &Self) -> Outcome {
        let peer = other.0.id();
        let script = format!("ip link add eth0 up type veth peer name eth0 netns {peer}");
        self.run(&script).await?;
        other.run("ip link set eth0 up").await?;
        futures::try_join!(self.run("await eth0"), other.run("await eth0")).map(drop)
    }

    /// Runs a shell script, in which `await NAME` waits for an interface's carrier.
    pub(crate) async fn run(&self, script: &str) -> Outcome {
        let script = format!(
            r#"PATH="$PATH:/usr/sbin:/sbin"
            await() {{ until ip link show $1 | grep -q 'state UP'; do sleep 0.02; done; }}
            {script}"#
        );
        let mut command = Command::new("nsenter");
        command.args(["--net", "--mount", "--target", &self.0.id().to_string()]);
        command.args(["sh", "-ec", &script]);
        ensure!(command.status().await?.success(), "{command:?} failed");
        Ok(())
    }
}

/// Starts a role on the far host, from one on the near host. The links are up once the role runs.
pub(crate) fn start_far(row: Row, role: &str) -> anyhow::Result<Child> {
    let near = "nsenter --net --target $PPID";
    let fetch = format!("{near} ip link set far$n netns $$; ip link set far$n name eth$n");
    // libfabric lists an interface only once its carrier is up, which takes both ends and a moment.
    let wait = format!(
        r#"for host in "" "{near}"; do
            until [ $($host ip link show | grep -c "eth.*state UP") = 2 ]; do sleep 0.02; done
        done"#
    );
    let script = script(2, &fetch, &wait);
    Child::launch(row, role, &["unshare", "--net", "sh", "-ec", &script])
}

/// From now on the far host drops all that it is sent, and says nothing.
pub(crate) async fn cut_off(far: &Child) -> Outcome {
    run_on(far, "ip address flush label 'eth*'").await
}

/// Undoes [`cut_off`].
pub(crate) async fn reconnect(far: &Child) -> Outcome {
    let script = "for n in 0 1; do ip address add 198.18.$n.2/24 dev eth$n; done";
    run_on(far, script).await
}

async fn run_on(far: &Child, script: &str) -> Outcome {
    let mut command = Command::new("nsenter");
    command.args(["--net", "--target", &far.id().to_string()]);
    command.args(["sh", "-ec", script]);
    ensure!(command.status().await?.success(), "{command:?} failed");
    Ok(())
}

/// Has `get` provide each `eth$n`, sets those up, runs `wait`, and then the test's binary.
fn script(host: u8, get: &str, wait: &str) -> String {
    let variable = Row::IP_VARIABLE;
    format!(
        r#"export PATH="$PATH:/usr/sbin:/sbin"
        for n in 0 1; do
            {get}
            ip address add 198.18.$n.{host}/24 dev eth$n
            ip link set eth$n up
        done
        ip link set lo up
        # An answer may come back over the other link.
        echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter
        {wait}
        for provider in TCP NET SOCKETS UDP; do export FI_${{provider}}_IFACE=eth0; done
        {variable}=198.18.0.{host} exec "$0""#
    )
}
