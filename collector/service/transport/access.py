"""Who may connect over TCP, and how a connection begins."""

import hmac
import ssl
import time
from collections.abc import Sequence

import attrs

from collector.errors import InputError, ProtocolError
from collector.protocol.packets import Auth, Clock, ClockReply, Hello, Packet, Reply
from collector.protocol.transport.address import Address
from collector.protocol.transport.token import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, read_token
from collector.service.config import Network
from collector.service.transport.listener import is_loopback
from collector.service.transport.peer import Peer
from collector.service.transport.remote_peer import RemotePeer

MAX_AUTH_BYTES = 4096
MAX_GREETING_BYTES = 128 << 10
_REMEDY = f"Put the service's in ${TOKEN_VARIABLE}, or its file in ${TOKEN_FILE_VARIABLE}"


@attrs.frozen
class Access:
    """The token that TCP clients must know, and the service's TLS settings."""

    token: str = attrs.field(default="", repr=False)
    tls: ssl.SSLContext | None = None


def load_access(network: Network, addresses: Sequence[Address]) -> Access:
    """Blocks. Raises InputError if these settings do not do for these addresses."""
    schemes = {address.scheme for address in addresses}
    if schemes == {"unix"}:
        return Access()
    token = read_token(network.token_file)
    for address in addresses:
        if address.is_remote and not token and not is_loopback(address):
            raise InputError(
                f"other hosts can reach {address}, so it needs a token. "
                f"Give --token-file FILE, or set ${TOKEN_VARIABLE}."
            )
    if "tls" not in schemes:
        if network.tls_cert:
            raise InputError("there is a certificate but no tls: address. Listen on tls:HOST:PORT.")
        return Access(token)
    if not network.tls_cert:
        raise InputError("a tls: address needs a certificate. Give --tls-cert and --tls-key.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(network.tls_cert, network.tls_key or None, password="")
    except OSError as error:
        cause = "they are not a pair in PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(
            f"cannot load the certificate {network.tls_cert} and its key: {cause}. "
            "Check both files; the key must have no password."
        ) from None
    return Access(token, context)


async def first_request(peer: Peer, access: Access) -> Packet | None:
    """Checks the token and tells the time. None if the peer left. Raises ProtocolError."""
    if isinstance(peer, RemotePeer):
        await peer.secure(access.tls)
        if access.token and not await _check_token(peer, access.token):
            return None
    while (size := await peer.next_size()) is not None:
        if size > MAX_GREETING_BYTES:
            raise ProtocolError(f"a first frame is limited to {MAX_GREETING_BYTES:,} bytes")
        if not await peer.finish_frame(size):
            break
        packet = peer.take_frame(size)
        if isinstance(packet, Auth):
            peer.send(Reply(request=packet.request))
        elif isinstance(packet, Clock):
            peer.send(ClockReply(request=packet.request, time_ns=time.time_ns()))
        elif isinstance(packet, Hello) and len(access.token) >= 8:
            return attrs.evolve(packet, command=packet.command.replace(access.token, "<token>"))
        elif packet is not None:
            return packet
    return None


async def _check_token(peer: Peer, token: str) -> bool:
    try:
        if (size := await peer.next_size()) is None:
            return False
        auth = peer.take_frame(size) if size <= MAX_AUTH_BYTES else None
    except ProtocolError:  # whose text may quote the frame
        auth = None
    if not isinstance(auth, Auth) or not auth.token:
        raise ProtocolError(f"it needs a token. {_REMEDY}")
    if not hmac.compare_digest(auth.token.encode(), token.encode()):
        raise ProtocolError(f"the token is wrong. {_REMEDY}")
    peer.send(Reply(request=auth.request))
    return True
