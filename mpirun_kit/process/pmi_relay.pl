# Relays a rank's connections to its launcher unchanged, and so sees MPI_Init, MPI_Finalize and MPI_Abort.
#
# It is the part of rank_wrapper.pl that is loaded once the rank speaks. A protocol that is not understood shows
# nothing, and the rank then counts as a program without MPI.

our (%option, $folder, @connections, $listener, $pmix_server, $child, $status, $has_spoken, $has_stopped_all);

my ($AF_INET, $SOCK_STREAM, $IPPROTO_TCP, $TCP_NODELAY, $WNOHANG) = (2, 1, 6, 1, 1);
my %PMI_EVENTS = (init => 'init', barrier_in => 'barrier', 'kvs-fence' => 'barrier', finalize => 'finalize');
my %PMIX_EVENTS = (0 => 'init', 1 => 'abort', 3 => 'barrier', 5 => 'finalize');    # by PMIX_REQ_CMD and its like
my $ABORT_DELAY = 0.25;    # seconds for the abort's message, and for a rank that failed earlier to report
my $QUIET_SPELL = 2;       # seconds

sub relay_until_end {
    my ($quiet_spells, $next_look) = (0, 1);
    while ($listener || grep { $_->{rank} } @connections) {
        $status = $? if !defined $status && waitpid($child, $WNOHANG) > 0;
        next if relay(defined $status ? 0 : $QUIET_SPELL);
        last if defined $status;    # all that it sent has been read
        next if !grep { $_->{in_mpi} && !$_->{has_met_all} } @connections;
        next if ++$quiet_spells < $next_look;
        $next_look *= 2;
        give_up_waiting() if a_rank_ended_outside_mpi();
    }
}

# Waits so many seconds for traffic, and passes it on. Returns 0 if the time ran out.
sub relay {
    my ($seconds) = @_;
    my @open = grep { $_->{rank} } @connections;
    my $ready = '';
    vec($ready, fileno $_, 1) = 1 for grep { $_ } $listener, map { @$_{qw(rank launcher)} } @open;
    my $count = select($ready, undef, undef, $seconds);
    return $count if $count <= 0;
    for my $connection (@open) {
        my ($rank_spoke, $launcher_spoke) = map { vec($ready, fileno $_, 1) } @$connection{qw(rank launcher)};
        from_rank($connection) if $rank_spoke;
        from_launcher($connection) if $launcher_spoke && $connection->{rank};
    }
    accept_pmix() if $listener && vec($ready, fileno $listener, 1);
    return $count;
}

sub accept_pmix {
    accept(my $rank, $listener) or return;
    socket(my $launcher, $AF_INET, $SOCK_STREAM, 0) or return;
    connect($launcher, $pmix_server) or return;
    for my $socket ($rank, $launcher) {
        binmode $socket;
        setsockopt($socket, $IPPROTO_TCP, $TCP_NODELAY, 1);
    }
    push @connections, {rank => $rank, launcher => $launcher, is_pmix => 1};
}

sub from_rank {
    my ($connection) = @_;
    my $data;
    if (!sysread($connection->{rank}, $data, 65536)) {
        delete $connection->{rank};
        # A launcher that saw this close would end the other ranks, and this process, before the report is made.
        delete $connection->{launcher} if !$connection->{in_mpi};
        return;
    }
    $has_spoken = 1;
    $connection->{is_pmi_2} ||= $data =~ /^[ \d]{6}cmd=/;
    for my $event ($connection->{is_pmix} ? pmix_events($connection, $data) : pmi_events($data)) {
        my ($name, $code) = @$event;
        $connection->{asked_to_join} = 1 if $name eq 'init';
        $connection->{in_barrier} = 1 if $name eq 'barrier';
        $connection->{in_mpi} = 0 if $name eq 'finalize';
        next if $name ne 'abort' || !$connection->{in_mpi};
        $has_stopped_all = $option{trust} && $code == 0;    # as OpenCoarrays does at STOP
        $has_stopped_all ? report_success('ended', 'end=stop') : report_failure("end=abort code=$code");
        pause(delete $option{linger} || $ABORT_DELAY);
        end_rank() if $code % 256 == 0 && !$has_stopped_all;    # the launcher would exit with 0
    }
    send_all($connection->{launcher}, $data);
}

sub from_launcher {
    my ($connection) = @_;
    my $data;
    if (!sysread($connection->{launcher}, $data, 65536)) {
        close $connection->{rank};    # a script's second MPI program would wait on it for ever
        delete @$connection{qw(rank launcher)};
        return;
    }
    $connection->{has_answered} = 1;
    # A stranger at the port gets no such answer.
    $connection->{in_mpi} = $connection->{has_joined} = 1 if delete $connection->{asked_to_join};
    $connection->{has_met_all} = 1 if $connection->{in_barrier};
    send_all($connection->{rank}, $data);
}

# A launcher ends the other ranks when a connection closes without this, though the rank has ended well.
sub finalize_for_rank {
    my ($connection) = @_;
    my $launcher = $connection->{launcher} or return;
    my $request = $connection->{is_pmi_2} ? '    13cmd=finalize;' : "cmd=finalize\n";
    if ($connection->{is_pmix}) {
        my ($sender, $tag, $first) = unpack 'a4 N x8 C', $connection->{last_message} // return;
        my $body = $first == 2 ? "\x02\x05" : pack 'N C', 1, 5;
        $request = pack('a4 N N x4', $sender, $tag + 1, length $body) . $body;
    }
    my $ready = '';
    vec($ready, fileno $launcher, 1) = 1;
    send_all($launcher, $request) or return;
    sysread($launcher, my $answer, 65536) if select($ready, undef, undef, $QUIET_SPELL) > 0;
}

# PMI-1 sends "cmd=abort exitcode=3\n", and PMI-2 a length and then "cmd=abort;isworld=TRUE;exitcode=3;".
sub pmi_events {
    my ($data) = @_;
    return ['abort', $data =~ /exitcode=(-?\d+)/ ? $1 : 1] if $data =~ /^[ \d]*cmd=abort\b/m;
    return map { [$PMI_EVENTS{$_}] } $data =~ /^[ \d]*cmd=(init(?= )|finalize|(?:barrier_in|kvs-fence)(?=;?$))/mg;
}

# After the handshake, each message has a header of 16 bytes with its length, and begins with a command.
sub pmix_events {
    my ($connection, $data) = @_;
    return if !$connection->{has_answered};
    $connection->{unread} .= $data;
    my @events;
    while (length $connection->{unread} >= 16) {
        my $size = 16 + unpack 'x8 N', $connection->{unread};
        last if length $connection->{unread} < $size;
        my $message = $connection->{last_message} = substr($connection->{unread}, 0, $size, '');
        my $body = substr($message, 16);
        my ($command, $code) = $body =~ /^\x02/ ? pmix_4_values($body) : pmix_3_values($body);
        push @events, [$PMIX_EVENTS{$command}, $code] if defined $command && $PMIX_EVENTS{$command};
    }
    return @events;
}

# Each value follows its count, which is 1. Up to version 3 an integer has four bytes.
sub pmix_3_values {
    my ($count, $command, undef, $code) = unpack 'N C N l>', $_[0];
    return ($count // 0) == 1 ? ($command, $code) : ();
}

# From version 4 it has seven bits in each byte, the lowest first, and its sign in the lowest bit.
sub pmix_4_values {
    my ($command, $digits) = $_[0] =~ /^\x02(.)(?:\x02([\x80-\xff]*[\x00-\x7f]))?/s;
    my $folded = 0;
    $folded = $folded << 7 | $_ & 127 for reverse unpack 'C*', $digits // '';
    return ord $command, $folded & 1 ? -1 - ($folded >> 1) : $folded >> 1;
}

# MPI_Init needs every rank, and can never end if one has gone without calling it.
sub a_rank_ended_outside_mpi {
    defined $folder && opendir(my $listing, $folder) or return 0;
    return scalar grep { /^outside\./ } readdir $listing;
}

sub give_up_waiting {
    report_failure('end=stranded');
    end_rank();
}

sub end_rank {
    kill 'KILL', $child if !defined $status;
    pause($option{linger});
    exit 1;
}

1;
