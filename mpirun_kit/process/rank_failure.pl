# The part of rank_wrapper.pl that decides whether the rank has failed, from its status, its connections and the
# observer's notes.

our (%option, @connections, $status, $kills_before, $has_spoken, $has_stopped_all, $told_to_end);
my $SIGKILL = 9;
my ($has_failed, $is_quietly_stored);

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

1;
