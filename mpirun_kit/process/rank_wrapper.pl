# Runs one rank as its child, and reports how that ended. launch/failure/diagnosis.py reads the reports.
# It is Perl because every rank pays for it: a shell cannot relay a socket, and Python takes four times as long to start.
# Reports go to files, since launchers split, label and drop standard error.
#
#   perl -t rank_wrapper.pl KEY=VALUE,... PROGRAM ARGUMENT...
#
#   rank      the variable that holds the rank's number
#   accept    exit codes that are no failure, with + between them. The launcher is told 0, and so ends no other rank
#   forward   pass signals on to the rank, for a launcher that signals only the process that it started
#   observe   load the observer into the rank, and hear its notes. With 2 the launch has several ranks
#   trust     judge the rank by its exit status alone
#   quiet     PERL_BADLANG was set only for this script, and is not to reach the rank
#   linger    seconds to wait after a failure
#   least     seconds to last after a success
#   usage     report the rank's CPU time and, if this is the number of getrusage(2), its peak memory
#   reports   the launch's folder. It comes last, since a path may hold a comma
#
# A rank that uses MPI has a connection to its launcher, by PMI or PMIx. It is relayed unchanged through this process,
# which so sees MPI_Init, MPI_Finalize and MPI_Abort. A protocol that is not understood shows nothing, and the rank then
# counts as a program without MPI. Where MPI has another way to its launcher, only the observer sees it.
#
# Every rank pays for this script, so it is one file and loads no module. Perl starts in a quarter of Python's time, and a
# shell can neither relay a socket nor tell exit(139) from SIGSEGV. With -t, Perl ignores PERL5OPT and PERL5LIB.

my ($AF_UNIX, $AF_INET, $SOCK_STREAM, $IPPROTO_TCP, $TCP_NODELAY) = (1, 2, 1, 6, 1);
my ($F_SETFD, $FD_CLOEXEC, $WNOHANG, $ENOENT, $EINTR, $SIGKILL) = (2, 1, 1, 2, 4, 9);
my %PMI_EVENTS = (init => 'init', barrier_in => 'barrier', 'kvs-fence' => 'barrier', finalize => 'finalize');
my %PMIX_EVENTS = (0 => 'init', 1 => 'abort', 3 => 'barrier', 5 => 'finalize');    # by PMIX_REQ_CMD and its like
my $ABORT_DELAY = 0.25;    # seconds for the abort's message, and for a rank that failed earlier to report
my $QUIET_SPELL = 2;       # seconds

$SIG{__WARN__} = sub { };    # -t warns of all that comes from outside
my ($settings, @command) = @ARGV;
my ($pairs, $folder) = split /,reports=/, $settings, 2;
my %option = map { split /=/, $_, 2 } split /,/, $pairs;
my $began = $option{least} ? uptime() : 0;
my $host = contents('/proc/sys/kernel/hostname') =~ /([\w.-]+)/ ? $1 : '?';
my $kills_before = kills_for_memory();

my @connections;    # each has the sockets "rank" and "launcher", and what has passed between them
my ($child, $status, $has_spoken, $has_stopped_all, $told_to_end, $has_failed, $is_quietly_stored, @ignored);
delete $ENV{PERL_BADLANG} if $option{quiet};
my ($notes, $notes_sink) = $option{observe} ? load_observer() : ();
my $rank_end = divert_pmi();
my ($listener, $pmix_server) = divert_pmix();
my $offered = ($rank_end ? ' pmi=1' : '') . ($listener ? ' pmix=1' : '');
catch_signals();
start_rank();
relay_until_end();
finish();

sub contents {
    my ($path) = @_;
    open(my $file, '<', $path) or return '';
    local $/;
    return scalar <$file>;
}

sub uptime { return (split ' ', contents('/proc/uptime'))[0] }

sub kills_for_memory { return contents('/proc/vmstat') =~ /^oom_kill (\d+)/m ? $1 : 0 }

sub pause {
    my ($seconds) = @_;
    (undef, $seconds) = select(undef, undef, undef, $seconds) while ($seconds // 0) > 0;    # a signal cuts it short
}

sub send_all {
    my ($handle, $data) = @_;
    while (length $data) {
        my $sent = syswrite($handle, $data);
        return 0 if !defined $sent && $! != $EINTR;
        substr($data, 0, $sent // 0) = '';
    }
    return 1;
}

# --- Running the rank

sub divert_pmi {
    return if ($ENV{PMI_FD} // '') !~ /^\d+$/ || !-S "/dev/fd/$ENV{PMI_FD}";
    open(my $launcher, '+<&=', $ENV{PMI_FD}) or return;
    socketpair(my $ours, my $theirs, $AF_UNIX, $SOCK_STREAM, 0) or give_up("cannot relay PMI: $!");
    binmode $_ for $launcher, $ours;
    fcntl($launcher, $F_SETFD, $FD_CLOEXEC);
    fcntl($theirs, $F_SETFD, 0);
    $ENV{PMI_FD} = fileno $theirs;
    push @connections, {rank => $ours, launcher => $launcher};
    return $theirs;
}

sub divert_pmix {
    my $address = qr{tcp4://127\.0\.0\.1:(\d+)};
    my @names = grep { /^PMIX_SERVER_URI/ && $ENV{$_} =~ $address } keys %ENV;
    return if !@names;
    my ($server_port) = $ENV{$names[0]} =~ $address;
    socket(my $socket, $AF_INET, $SOCK_STREAM, 0) or give_up("cannot relay PMIx: $!");
    bind($socket, loopback(0)) && listen($socket, 8) or give_up("cannot relay PMIx: $!");
    my $port = unpack 'x2 n', getsockname $socket;
    $ENV{$_} =~ s/:$server_port\b/:$port/ for @names;
    return $socket, loopback($server_port);
}

sub loopback { return pack 'S n C4 x8', $AF_INET, $_[0], 127, 0, 0, 1 }

# observer/rank.c describes the variable. The rank holds no descriptor for its notes: it opens ours by name.
sub load_observer {
    pipe(my $source, my $sink) or return;
    my $library = __FILE__ =~ s{process/rank_wrapper\.pl$}{observer/libobserver.so}r;
    my $inode = (stat $sink)[1];
    $ENV{LD_PRELOAD} = join ':', grep { length } $ENV{LD_PRELOAD}, $library;
    $ENV{MPIRUN_KIT_RANK} = sprintf '%010d %s 0 - /proc/%d/fd/%d', $$, $inode, $$, fileno $sink;
    return $source, $sink;
}

sub catch_signals {
    my %ends = map { $_ => 1 } qw(HUP INT QUIT ALRM TERM XCPU);
    my %faults = map { $_ => 1 } qw(ILL BUS FPE SEGV);
    my $handler = sub {
        my ($name) = @_;
        $told_to_end ||= $ends{$name};
        kill $name, $child if $option{forward} && $child;
        $SIG{$name} = 'DEFAULT' if $faults{$name};    # a fault of this process's own would come again for ever
    };
    for my $name (grep { !/^(?:KILL|STOP|CHLD|CLD|IOT|POLL|UNUSED|PIPE|NUM3[23]|__\w+)$/ } keys %SIG) {
        push @ignored, $name if ($SIG{$name} // '') eq 'IGNORE';
        $SIG{$name} = $handler;
    }
    $SIG{CHLD} = sub { };    # which interrupts select
}

sub start_rank {
    $child = fork // give_up("cannot start $command[0]: $!");
    if (!$child) {
        $SIG{$_} = 'IGNORE' for @ignored;
        my $program = $command[0];
        { exec {$program} @command }
        exec {"./$program"} @command if $! == $ENOENT && $program !~ m{/};    # where launchers look too
        send_all(\*STDERR, "mpirun-kit: $program: $!\n");
        exit($! == $ENOENT ? 127 : 126);
    }
    kill 'TERM', $child if $told_to_end;
    $SIG{PIPE} = 'IGNORE';
    binmode STDERR;
    close $rank_end if $rank_end;
    open(STDIN, '<', '/dev/null');    # whoever writes to the rank must see it close its input
}

sub give_up {
    send_all(\*STDERR, "mpirun-kit: $_[0]\n");
    report_failure('end=exit code=126');
    pause($option{linger});
    exit 126;
}

# --- Relaying its connections

sub relay_until_end {
    my ($quiet_spells, $next_look) = (0, 1);
    while ($listener || grep { $_->{rank} } @connections) {
        $status = $? if !defined $status && waitpid($child, $WNOHANG) > 0;
        next if relay(defined $status ? 0 : $QUIET_SPELL);
        last if defined $status;    # all that it sent has been read
        next if !grep { $_->{in_mpi} && !$_->{has_met_all} } @connections;
        next if ++$quiet_spells < $next_look;
        $next_look *= 2;
        next if !a_rank_ended_outside_mpi();
        report_failure('end=stranded');
        end_rank();
    }
    until (defined $status) {
        $status = $? if waitpid($child, 0) > 0;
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
        delete $connection->{launcher} if ($has_spoken || $connection->{is_pmix}) && !$connection->{in_mpi};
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

sub end_rank {
    kill 'KILL', $child if !defined $status;
    pause($option{linger});
    exit 1;
}

# --- Reporting

sub finish {
    my ($code, %noted) = ($status >> 8, read_notes());
    exit_if_failed(%noted);
    finalize_for_rank($_) for grep { $_->{in_mpi} } @connections;
    my $seen = join '', $offered, map { " $_=1" } grep { $noted{$_} } qw(unstarted cleared finalized);
    report_success($has_spoken ? ('ended', "end=exit code=$code") : ('outside', "end=outside code=$code$seen"));
    pause($began + $option{least} - uptime()) if $option{least};
    exit 0;
}

sub exit_if_failed {
    my %noted = @_;
    my ($signal, $code) = ($status & 127, $status >> 8);
    my @open = grep { $_->{in_mpi} } @connections;
    # MPICH tells its launcher of MPI_Finalize only in an exit handler, which _exit and exec pass by.
    my $is_excused = $option{trust} || ($noted{finalized} // 0) >= grep { $_->{has_joined} } @connections;
    my $is_unheard = !$has_spoken && !$noted{finalized};
    my $is_in_mpi = @open && !$is_excused || $noted{inside} || $is_unheard && $noted{began} && !$noted{unstarted};
    my $is_accepted = grep { $_ == $code } split /\+/, $option{accept} // '';
    if ($has_stopped_all) {
        exit 0;
    } elsif ($signal == $SIGKILL && kills_for_memory() > $kills_before) {
        report_failure("end=memory code=$signal");
    } elsif ($signal) {
        my $stack = contents('/proc/self/limits') =~ /^Max stack size +(\d+)/m ? " stack=$1" : '';
        report_failure("end=signal code=$signal$stack");
    } elsif ($noted{early} && $code <= 1 || $is_in_mpi && !$code) {
        report_failure('end=early');
    } elsif ($code && ($is_in_mpi || !$is_accepted)) {
        report_failure("end=exit code=$code");
    } elsif (!$code && $is_unheard && $noted{unstarted} && $option{observe} > 1) {
        report_failure('end=unstarted');
    }
    if ($has_failed) {
        exit 0 if $is_quietly_stored;
        pause($option{linger});
        exit($signal ? 128 + $signal : $code || 1);    # to die of the signal would put Perl's core over the rank's
    }
}

# Standard error brings it at once, and the file brings it for certain. A rank that was told to end is no culprit, and
# its launcher is not to cut short the others, which may still be saving their state.
sub report_failure {
    my ($fields) = @_;
    return if $has_failed;
    $has_failed = 1;
    my $line = report_line($told_to_end ? "$fields told=1" : $fields);
    send_all(\*STDERR, $line) if !$told_to_end;
    $is_quietly_stored = store('failed', $line) && $told_to_end;
}

# How many times the observer has noted each thing.
sub read_notes {
    my ($ready, $text, %counts) = ('', '');
    return if !$notes;
    vec($ready, fileno $notes, 1) = 1;
    sysread($notes, $text, 1 << 20) if select($ready, undef, undef, 0) > 0;
    $counts{$_}++ for $text =~ /:(\w+)$/mg;
    return %counts;
}

sub report_success {
    my ($kind, $fields) = @_;
    my $line = report_line($fields);
    send_all(\*STDERR, $line) if defined $folder && !store($kind, $line);
}

sub report_line {
    my ($fields) = @_;
    my $rank = $ENV{$option{rank} // ''} // '?';
    my ($launch) = ($folder // '') =~ /(\w{8})$/;
    $fields .= used() if $option{usage};
    return "mpirun-kit: rank=$rank host=$host pid=" . ($child // $$) . " $fields" . ($launch ? " launch=$launch\n" : "\n");
}

sub used {
    my (undef, undef, $user, $system) = times;
    my ($RUSAGE_CHILDREN, $buffer) = (-1, "\0" x 256);
    syscall($option{usage} + 0, $RUSAGE_CHILDREN, $buffer) if $option{usage} > 0;
    return sprintf ' ms=%d kb=%d', 1000 * ($user + $system), unpack 'x32 q', $buffer;
}

# Each node has files of its own, since NFS keeps appended lines whole only among the processes of one node.
sub store {
    my ($kind, $line) = @_;
    defined $folder && open(my $file, '>>:raw', "$folder/$kind.$host") or return 0;
    return send_all($file, $line) && close $file;
}
